// Answers each request on port 8080 with its argument.
package main

import (
	"net/http"
	"os"
)

func main() {
	page := []byte(os.Args[1])
	panic(http.ListenAndServe(":8080", http.HandlerFunc(func(reply http.ResponseWriter, _ *http.Request) {
		reply.Write(page)
	})))
}
