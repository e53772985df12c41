# shellcheck shell=sh
# Compiles an HTTP server, packs it, and asks it for pages until HotSpot has compiled it too.
javac -d classes /guests/Page.java
jar --create --file page.jar --main-class Page -C classes .
java -XX:+PrintCompilation -jar page.jar 'from Java
' >compiled &
await curl -sf http://localhost:8080/
curl -sf 'http://localhost:8080/[1-500]' | uniq -c
grep -q sun.net.httpserver compiled && echo compiled
kill $!
wait $! || echo "status $?"
