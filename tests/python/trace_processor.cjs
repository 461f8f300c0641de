// Runs Perfetto's trace processor, from the web worker in the current folder.
// Its requests are read from stdin, and its replies written to stdout.

const fs = require("node:fs");
const vm = require("node:vm");

// As much of a web worker as it needs.
globalThis.self = globalThis;
globalThis.WorkerGlobalScope = class {};
globalThis.location = { href: "" };
globalThis.XMLHttpRequest = class {
  open(_method, file) {
    this.response = fs.readFileSync(file);
  }
  send() {}
};
globalThis.process = undefined;

vm.runInThisContext(fs.readFileSync("engine_bundle.js", "utf8"));
const replies = [];
const port = { postMessage: (reply) => replies.push(reply) };
setTimeout(() => {
  self.onmessage({ data: port });
  port.onmessage({ data: fs.readFileSync(0) });
  fs.writeFileSync(1, Buffer.concat(replies));
});
