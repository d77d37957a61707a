// Uses a table over TLS, with a token. See docs/grpc.md.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	pb "example/tensoryardv1"
)

func text(value string) *pb.AttrValue {
	return &pb.AttrValue{Value: &pb.AttrValue_StringValue{StringValue: value}}
}

func dtype(value pb.DataType) *pb.AttrValue {
	return &pb.AttrValue{Value: &pb.AttrValue_Dtype{Dtype: value}}
}

func tensor(value *pb.Tensor) *pb.Input {
	return &pb.Input{Source: &pb.Input_Tensor{Tensor: value}}
}

func keys(values ...int64) *pb.Input {
	return tensor(&pb.Tensor{Dtype: pb.DataType_INT64, Shape: []int64{int64(len(values))}, Ints: values})
}

func main() {
	tls, err := credentials.NewClientTLSFromFile(os.Getenv("TENSORYARD_CA_CERT"), "")
	if err != nil {
		log.Fatal(err)
	}
	channel, err := grpc.Dial(os.Getenv("TENSORYARD_ADDRESS"), grpc.WithTransportCredentials(tls))
	if err != nil {
		log.Fatal(err)
	}
	defer channel.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+os.Getenv("TENSORYARD_TOKEN"))

	table := &pb.Input{Source: &pb.Input_Output{Output: &pb.OutputRef{Op: 0}}}
	rows := &pb.Tensor{Dtype: pb.DataType_FLOAT32, Shape: []int64{2, 2}, Floats: []float32{1, 2, 3, 4}}
	reply, err := pb.NewTensoryardClient(channel).Execute(ctx, &pb.ExecuteRequest{
		ReplyEncoding: pb.TensorEncoding_TYPED,
		Ops: []*pb.Op{
			{Op: "MutableHashTableOfTensorsV2", Attrs: map[string]*pb.AttrValue{
				"container":   text("ads"),
				"shared_name": text("users"),
				"key_dtype":   dtype(pb.DataType_INT64),
				"value_dtype": dtype(pb.DataType_FLOAT32),
				"value_shape": {Value: &pb.AttrValue_Shape{Shape: &pb.Shape{Dims: []int64{2}}}},
			}},
			{Op: "LookupTableInsertV2", Inputs: map[string]*pb.Input{
				"table_handle": table, "keys": keys(7, 8), "values": tensor(rows),
			}},
			{Op: "LookupTableFindV2", Inputs: map[string]*pb.Input{"table_handle": table, "keys": keys(8, 9)}},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(reply.Results[2].Outputs[0].GetTensor().Floats)
}
