import java.util.Arrays;
import java.util.concurrent.FutureTask;

/** As sorts.c. The time is that of a second run, which HotSpot has compiled. */
public class Sorts {
    static final int LENGTH = 4096;

    static long sumOfMedians(long state, int arrays) {
        long sum = 0;
        for (; arrays > 0; arrays--) {
            int[] numbers = new int[LENGTH];
            for (int i = 0; i < LENGTH; i++)
                numbers[i] = (int) (state = state * 48271 % 2147483647);
            Arrays.sort(numbers);
            sum += numbers[LENGTH / 2];
        }
        return sum;
    }

    static long inTwoThreads(int arrays) throws Exception {
        FutureTask<Long> first = new FutureTask<>(() -> sumOfMedians(1, arrays));
        FutureTask<Long> second = new FutureTask<>(() -> sumOfMedians(2, arrays));
        new Thread(first).start();
        new Thread(second).start();
        return first.get() + second.get();
    }

    public static void main(String[] words) throws Exception {
        int arrays = Integer.parseInt(words[0]);
        inTwoThreads(arrays / 2);
        long start = System.nanoTime();
        long sum = inTwoThreads(arrays);
        double seconds = (System.nanoTime() - start) / 1e9;
        System.out.println(sum);
        System.out.println(seconds);
    }
}
