// As sorts.c, with two goroutines.
package main

import (
	"fmt"
	"os"
	"sort"
	"strconv"
	"time"
)

const length = 4096

func sumOfMedians(state, arrays int) (sum int) {
	for ; arrays > 0; arrays-- {
		numbers := make([]int, length)
		for i := range numbers {
			state = state * 48271 % 2147483647
			numbers[i] = state
		}
		sort.Ints(numbers)
		sum += numbers[length/2]
	}
	return
}

func main() {
	arrays, err := strconv.Atoi(os.Args[1])
	if err != nil {
		panic(err)
	}
	start, sums := time.Now(), make(chan int)
	for seed := 1; seed <= 2; seed++ {
		go func(seed int) { sums <- sumOfMedians(seed, arrays) }(seed)
	}
	fmt.Println(<-sums + <-sums)
	fmt.Println(time.Since(start).Seconds())
}
