"use strict";
// Whatever comes from the server enters the document through text nodes, never as markup.

const $ = (id) => document.getElementById(id);

let key = sessionStorage.getItem("key") ?? "";

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

// Paths are under the page's own, so that it works under a proxy's prefix. No header can carry a control character, so
// a key that has one is sent as none, and is refused like any other wrong one.
function call(path, options = {}) {
  const bytes = /[\0-\x1f\x7f]/.test(key) ? "" : String.fromCharCode(...new TextEncoder().encode(key));
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${bytes}` };
  return fetch(location.origin + location.pathname.replace(/\/?$/, "/") + path, { ...options, headers });
}

function button(label, action) {
  return Object.assign(make("button", "quiet small", label), { type: "button", onclick: action });
}
