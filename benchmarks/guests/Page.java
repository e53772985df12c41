import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;

/** Answers each request on port 8080 with its argument. */
public class Page {
    public static void main(String[] words) throws Exception {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        byte[] page = words[0].getBytes();
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 128);
        server.createContext("/", exchange -> {
            exchange.sendResponseHeaders(200, page.length);
            exchange.getResponseBody().write(page);
            exchange.close();
        });
        server.start();
    }
}
