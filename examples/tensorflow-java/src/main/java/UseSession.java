import java.lang.reflect.Constructor;
import java.lang.reflect.Field;
import java.util.List;
import org.tensorflow.Graph;
import org.tensorflow.Result;
import org.tensorflow.Session;
import org.tensorflow.internal.c_api.TF_Graph;
import org.tensorflow.internal.c_api.TF_Session;
import org.tensorflow.internal.c_api.TF_SessionOptions;
import org.tensorflow.internal.c_api.TF_Status;
import org.tensorflow.internal.c_api.global.tensorflow;
import org.tensorflow.op.Ops;
import org.tensorflow.op.core.MutableHashTable;
import org.tensorflow.op.core.OrderedMapStage;
import org.tensorflow.op.core.OrderedMapUnstageNoKey;
import org.tensorflow.types.TFloat32;
import org.tensorflow.types.TInt64;
import org.tensorflow.types.family.TType;

/** Uses a table and an ordered map on the daemon at TENSORYARD_ADDRESS, from TensorFlow Java. */
public final class UseSession {
  /** Session has no constructor that takes a target, so this opens one through the C API. */
  static Session connect(Graph graph, String target) throws ReflectiveOperationException {
    Field handle = Graph.class.getDeclaredField("nativeHandle");
    Constructor<Session> wrap = Session.class.getDeclaredConstructor(Graph.class, TF_Session.class);
    handle.setAccessible(true);
    wrap.setAccessible(true);
    try (TF_Status status = TF_Status.newStatus();
        TF_SessionOptions options = TF_SessionOptions.newSessionOptions()) {
      tensorflow.TF_SetTarget(options, target);
      TF_Session session = TF_Session.newSession((TF_Graph) handle.get(graph), options, status);
      status.throwExceptionIfNotOK();
      return wrap.newInstance(graph, session);
    }
  }

  public static void main(String[] arguments) throws ReflectiveOperationException {
    String address = System.getenv().getOrDefault("TENSORYARD_ADDRESS", "127.0.0.1:7470");
    try (Graph graph = new Graph();
        Session session = connect(graph, "grpc://" + address)) {
      Ops tf = Ops.create(graph);
      var table =
          tf.mutableHashTable(
              TInt64.class, TFloat32.class, MutableHashTable.container("ads").sharedName("bids"));
      session.run(tf.lookupTableInsert(table, tf.array(7L, 8L), tf.array(0.5f, 2f)));

      List<Class<? extends TType>> dtypes = List.of(TFloat32.class);
      for (long key : new long[] {9, 8}) {
        var bid = tf.lookupTableFind(table, tf.constant(key), tf.constant(-1f));
        session.run(
            tf.orderedMapStage(
                tf.constant(key),
                tf.array(0),
                List.of(bid),
                dtypes,
                OrderedMapStage.container("ads").sharedName("queue")));
      }

      var first =
          tf.orderedMapUnstageNoKey(
              tf.array(0), dtypes, OrderedMapUnstageNoKey.container("ads").sharedName("queue"));
      try (Result result = session.runner().fetch(first.key()).fetch(first.values().get(0)).run()) {
        System.out.printf(
            "key %d has the bid %s%n",
            ((TInt64) result.get(0)).getLong(), ((TFloat32) result.get(1)).getFloat());
      }
    }
  }
}
