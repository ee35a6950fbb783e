// The suite's mock servers listen on every interface. This keeps them on loopback.
const net = require("node:net");

const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port, ...rest) {
  // On a busy machine, Node's idle timer can fire before a waiting request is read.
  if ("keepAliveTimeout" in this) this.keepAliveTimeout = 0;
  if (typeof port !== "number" || typeof rest[0] === "string") {
    return listen.call(this, port, ...rest);
  }
  // Binding to a host is put off for a lookup, and the suite reads the port at once.
  const ready = rest.find((argument) => typeof argument === "function");
  if (ready) this.once("listening", ready);
  this._listen2("127.0.0.1", port, 4, 511);
  return this;
};
