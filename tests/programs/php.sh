# shellcheck shell=sh
# nginx passes requests to PHP-FPM's pool, whose workers share an opcode cache and compile regular expressions.
cat >/etc/nginx/sites-enabled/default <<'END'
server {
    listen 80;
    root /var/www/html;
    location ~ \.php$ { include snippets/fastcgi-php.conf; fastcgi_pass unix:/run/php/php8.2-fpm.sock; }
}
END
cat >/var/www/html/index.php <<'END'
<?php preg_match('/(\w+)@(\w+)/', $_POST['to'], $parts);
echo PHP_SAPI, " $parts[2] ", PCRE_JIT_SUPPORT, opcache_get_status()['opcache_enabled'], "\n";
END
mkdir -p /run/php
php-fpm8.2
nginx
await curl -sf -d to=a@b http://localhost/index.php
curl -f --no-progress-meter --parallel --parallel-max 8 -d to=ann@example 'http://localhost/index.php?[1-200]' | uniq -c
