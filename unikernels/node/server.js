"use strict";

const crypto = require("crypto");
const express = require("express");

const app = express();
app.get("/", (request, response) => response.send(`Hello from node ${process.version}, in a unikernel.\n`));
app.post("/sha256", express.raw({ type: "*/*", limit: "16mb" }), (request, response) => {
  response.json({ sha256: crypto.createHash("sha256").update(request.body).digest("hex") });
});
app.use("/source", express.static(__dirname));

const server = app.listen(8080, () => console.log("listening on port 8080"));
process.on("SIGTERM", () => server.close());
