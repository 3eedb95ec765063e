"use strict";
// markdown-it only parses. The elements are made here, from its tokens, so no text of the model's is ever read as HTML.

const markdown = markdownit({ html: false, linkify: true, breaks: true });

function link(address, ...children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return make("span", "", ...children);
  return Object.assign(make("a", "", ...children), { href: address, title: address, target: "_blank", rel: "noreferrer" });
}

// Browsers offer the clipboard only on HTTPS and loopback, and the page is often opened across a network.
async function copy(code) {
  if (navigator.clipboard) return navigator.clipboard.writeText(code.textContent);
  getSelection().selectAllChildren(code);
  if (!document.execCommand("copy")) throw new Error();
}

function codeBlock({ content, info }) {
  const code = make("code", "", content.replace(/\n$/, ""));
  const copier = button("Copy", async () => {
    copier.textContent = await copy(code).then(() => "Copied", () => "Not copied");
    setTimeout(() => (copier.textContent = "Copy"), 1500);
  });
  return make("div", "code", make("div", "", make("span", "note", info.trim()), copier), make("pre", "", code));
}

function opened(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const element = make(token.hidden ? "span" : token.tag);
  if (token.attrGet("start") !== null) element.start = token.attrGet("start");
  element.style.textAlign = token.attrGet("style")?.split(":")[1] ?? "";
  return element;
}

function leaf(token) {
  if (token.type === "inline") return elements(token.children);
  if (token.type === "fence" || token.type === "code_block") return codeBlock(token);
  if (token.type === "code_inline") return make("code", "", token.content);
  if (token.type === "image") return link(token.attrGet("src"), `[image: ${token.content}]`);
  return token.tag === "br" || token.tag === "hr" ? make(token.tag) : token.content;
}

function elements(tokens) {
  const open = [document.createDocumentFragment()];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(opened(token)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token));
  }
  return open[0];
}

// Blocks that have not changed stay, so that a selection or a click in them outlasts the next token.
function showMarkdown(holder, text) {
  const blocks = [...elements(markdown.parse(text, {})).childNodes];
  const shown = [...holder.childNodes];
  let same = 0;
  while (same < shown.length && shown[same].isEqualNode(blocks[same] ?? null)) same++;
  for (const block of shown.slice(same)) block.remove();
  for (const block of blocks.slice(same)) holder.append(block);
}
