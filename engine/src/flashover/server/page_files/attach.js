"use strict";
// Images for the next message, which are pasted, dropped or chosen. Each is a data URL, or null if a reload
// has lost it.

const LARGEST_FILE = 40 << 20; // bytes, which in base64 leave some of a request for the rest
const NOT_KEPT = "[The image was left out: it was too large for the browser to keep through a reload.]";

let attached = [];

function thumbnail(url) {
  if (!url) return make("div", "note", NOT_KEPT);
  return Object.assign(make("img", "thumbnail"), { src: url, alt: "An attached image" });
}

function setAttached(urls) {
  attached = urls;
  const shown = urls.map((url, at) => make("span", "", thumbnail(url), button("Remove", () => setAttached(attached.toSpliced(at, 1)))));
  $("attached").replaceChildren(...shown);
}

async function attach(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    const refusal = !file.type.startsWith("image/") ? "is not an image" : file.size > LARGEST_FILE ? "is larger than 40 MiB" : "";
    if (!refusal) await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.result) setAttached([...attached, reader.result]);
    else $("attached").append(make("span", "error", `${file.name} ${refusal || "cannot be read"}.`));
  }
}

function contentOf({ question, images = [] }) {
  if (!images.length) return question;
  const part = (url) => (url ? { type: "image_url", image_url: { url } } : { type: "text", text: NOT_KEPT });
  return [...images.map(part), { type: "text", text: question }];
}

addEventListener("paste", (event) => {
  // A spreadsheet's cells come as text and as a picture of it, whereas a copied file's text is only its name.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => ($("files").value = ""));
