# shellcheck shell=sh
# Builds a program whose goroutines talk over TCP, and runs it.
cat >main.go <<'END'
package main

import (
	"fmt"
	"net"
)

func main() {
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	for n := 1; n <= 100; n++ {
		go func(n int) {
			connection, _ := net.Dial("tcp", listener.Addr().String())
			fmt.Fprintln(connection, n)
		}(n)
	}
	sum := 0
	for count, n := 0, 0; count < 100; count++ {
		connection, _ := listener.Accept()
		fmt.Fscan(connection, &n)
		sum += n
	}
	fmt.Println(sum)
}
END
go mod init example.org/sum
go build
./sum
