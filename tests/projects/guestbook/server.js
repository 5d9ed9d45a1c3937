const fs = require("fs");
const path = require("path");
const express = require("express");
const multer = require("multer");

const entries = path.join(__dirname, "entries.json");
const upload = multer({ dest: "uploads/" });
if (!fs.existsSync(entries)) fs.writeFileSync(entries, "[]");

const read = () => JSON.parse(fs.readFileSync(entries));
const app = express();
app.use("/uploads", express.static("uploads"));
app.get("/", (request, response) => response.json(read()));
app.post("/", upload.single("photo"), (request, response) => {
  const entry = { text: request.body.text, photo: `/uploads/${request.file.filename}` };
  fs.writeFileSync(entries, JSON.stringify([...read(), entry]));
  response.json(entry);
});
app.listen(process.env.PORT, process.env.HOST);
