// Checks a history for linearizability with Porcupine.
//
// It reads one JSON operation a line. Each object is a number that starts at 0, and is read,
// written or added to. The exit code is 0 only if every object's history is linearizable.
package main

import (
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

type operation struct {
	Object string
	Kind   string
	Value  int64
	Call   int64
	Return int64
}

var number = porcupine.Model{
	Init: func() interface{} { return int64(0) },
	Step: func(state, input, _ interface{}) (bool, interface{}) {
		held, op := state.(int64), input.(operation)
		switch op.Kind {
		case "write":
			return true, op.Value
		case "add":
			return true, held + op.Value
		}
		return op.Kind == "read" && op.Value == held, held
	},
}

func main() {
	histories := map[string][]porcupine.Operation{}
	count := 0
	for decoder := json.NewDecoder(os.Stdin); ; count++ {
		var op operation
		if err := decoder.Decode(&op); err == io.EOF {
			break
		} else if err != nil {
			log.Fatal(err)
		}
		histories[op.Object] = append(histories[op.Object],
			porcupine.Operation{Input: op, Call: op.Call, Return: op.Return})
	}
	for object, history := range histories {
		if result := porcupine.CheckOperationsTimeout(number, history, time.Minute); result != porcupine.Ok {
			fmt.Printf("%s: %s\n", object, result)
			os.Exit(1)
		}
	}
	fmt.Printf("%d operations on %d objects are linearizable\n", count, len(histories))
}
