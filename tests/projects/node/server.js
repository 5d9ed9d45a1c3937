const greeting = require("fs").readFileSync("greeting.txt");

require("http")
  .createServer((request, response) => response.end(greeting))
  .listen(process.env.PORT, "localhost");
