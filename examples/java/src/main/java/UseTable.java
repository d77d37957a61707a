import io.grpc.Grpc;
import io.grpc.Metadata;
import io.grpc.TlsChannelCredentials;
import io.grpc.stub.MetadataUtils;
import java.io.File;
import java.util.List;
import java.util.concurrent.TimeUnit;
import tensoryard.v1.*;

/** Uses a table over TLS, with a token. See docs/grpc.md. */
public class UseTable {
  static Input keys(Long... values) {
    var tensor = Tensor.newBuilder().setDtype(DataType.INT64).addShape(values.length);
    return Input.newBuilder().setTensor(tensor.addAllInts(List.of(values))).build();
  }

  public static void main(String[] args) throws Exception {
    var authority = new File(System.getenv("TENSORYARD_CA_CERT"));
    var tls = TlsChannelCredentials.newBuilder().trustManager(authority).build();
    var channel = Grpc.newChannelBuilder(System.getenv("TENSORYARD_ADDRESS"), tls).build();
    var headers = new Metadata();
    headers.put(
        Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER),
        "Bearer " + System.getenv("TENSORYARD_TOKEN"));
    var yard =
        TensoryardGrpc.newBlockingStub(channel)
            .withInterceptors(MetadataUtils.newAttachHeadersInterceptor(headers))
            .withDeadlineAfter(1, TimeUnit.MINUTES);

    var shape = Shape.newBuilder().addDims(2);
    var open =
        Op.newBuilder()
            .setOp("MutableHashTableOfTensorsV2")
            .putAttrs("container", AttrValue.newBuilder().setStringValue("ads").build())
            .putAttrs("shared_name", AttrValue.newBuilder().setStringValue("users").build())
            .putAttrs("key_dtype", AttrValue.newBuilder().setDtype(DataType.INT64).build())
            .putAttrs("value_dtype", AttrValue.newBuilder().setDtype(DataType.FLOAT32).build())
            .putAttrs("value_shape", AttrValue.newBuilder().setShape(shape).build());
    var table = Input.newBuilder().setOutput(OutputRef.newBuilder().setOp(0)).build();
    var rows = Tensor.newBuilder().setDtype(DataType.FLOAT32).addShape(2).addShape(2);
    rows.addAllFloats(List.of(1f, 2f, 3f, 4f));
    var insert =
        Op.newBuilder()
            .setOp("LookupTableInsertV2")
            .putInputs("table_handle", table)
            .putInputs("keys", keys(7L, 8L))
            .putInputs("values", Input.newBuilder().setTensor(rows).build());
    var find =
        Op.newBuilder()
            .setOp("LookupTableFindV2")
            .putInputs("table_handle", table)
            .putInputs("keys", keys(8L, 9L));

    var request = ExecuteRequest.newBuilder().setReplyEncoding(TensorEncoding.TYPED);
    try {
      var reply = yard.execute(request.addOps(open).addOps(insert).addOps(find).build());
      System.out.println(reply.getResults(2).getOutputs(0).getTensor().getFloatsList());
    } finally {
      channel.shutdownNow();
    }
  }
}
