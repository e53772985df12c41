// Leans on what Go's runtime asks of Linux: preemption by signals, faults as panics, timers and the poller.
package main

import (
	"fmt"
	"io"
	"net"
	"runtime"
	"time"
)

func dereference(pointer *int) (outcome string) {
	defer func() { outcome = fmt.Sprint(recover() != nil) }()
	return fmt.Sprint(*pointer)
}

func main() {
	runtime.GOMAXPROCS(4)
	go func() {
		for {
		}
	}()
	time.Sleep(time.Millisecond)
	var kept [][]byte
	for i := 0; i < 300; i++ {
		kept = append(kept[len(kept)/2:], make([]byte, 1<<20))
	}
	runtime.GC()
	fmt.Println("recovered", dereference(nil))

	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	go func() {
		peer, _ := listener.Accept()
		peer.Write(make([]byte, 1<<20))
		peer.Close()
	}()
	connection, _ := net.Dial("tcp", listener.Addr().String())
	fmt.Println(io.Copy(io.Discard, connection))
}
