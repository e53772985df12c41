# shellcheck shell=sh
# Packs a module, installs it with npm, and runs a script that has worker threads hash through it.
mkdir hash app
echo '{"name": "hash", "version": "1.2.3", "scripts": {"postinstall": "touch built"}}' >hash/package.json
echo 'module.exports = text => require("crypto").createHash("md5").update(text).digest("hex")' >hash/index.js
echo '{"name": "app", "scripts": {"start": "node main.js"}}' >app/package.json
cat >app/main.js <<'END'
const { Worker, isMainThread, parentPort } = require("worker_threads");
if (isMainThread) {
  new Worker(__filename).on("message", console.log);
} else {
  let sum = 0;
  for (let n = 0; n < 5e7; n++) sum = (sum + n) % 1000003;
  parentPort.postMessage(`${sum} ${require("hash")("abc")}`);
}
END
export npm_config_offline=true npm_config_update_notifier=false
(cd hash && npm pack --silent)
cd app || exit
npm install --silent --no-audit ../hash/hash-1.2.3.tgz
ls node_modules/hash/built
npm start --silent
