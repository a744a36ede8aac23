// Shows the page that the address's fragment names.

import { token } from "./lib/api.js";
import { find, h } from "./lib/dom.js";
import { Setting } from "./lib/setting.js";
import { browserPage } from "./pages/browser.js";
import { chatPage } from "./pages/chat.js";
import { costsPage } from "./pages/costs.js";
import { modelsPage } from "./pages/models.js";
import { overviewPage } from "./pages/overview.js";
import { receiptPage } from "./pages/receipt.js";
import { receiptsPage } from "./pages/receipts.js";
import { tensorsPage } from "./pages/tensors.js";
import { verifyPage } from "./pages/verify.js";
import { empty, loading, problem } from "./parts/states.js";

/** @import { Visit } from "./lib/dom.js" */
/** @typedef {{ path: RegExp, title: string, tab: string, page: (visit: Visit) => Node | Promise<Node> }} Route */

/** @type {Route[]} */
const ROUTES = [
  { path: /^\/?$/, title: "Overview", tab: "#/", page: overviewPage },
  { path: /^\/playground$/, title: "Chat", tab: "#/playground", page: chatPage },
  { path: /^\/playground\/tensors$/, title: "GEMM and softmax", tab: "#/playground", page: tensorsPage },
  { path: /^\/costs$/, title: "Costs", tab: "#/costs", page: costsPage },
  { path: /^\/models$/, title: "Models", tab: "#/models", page: modelsPage },
  { path: /^\/receipts$/, title: "Receipts", tab: "#/receipts", page: receiptsPage },
  { path: /^\/receipts\/(.+)$/, title: "Receipt", tab: "#/receipts", page: receiptPage },
  { path: /^\/verify$/, title: "Verify a receipt", tab: "#/receipts", page: verifyPage },
  { path: /^\/browser$/, title: "This browser", tab: "#/browser", page: browserPage },
];

/** @type {Route} */
const NOT_FOUND = {
  path: /^/,
  title: "Not found",
  tab: "",
  page: () => empty("There is no such page", h("a", { href: "#/" }, "Go to the overview")),
};

const main = find("main", HTMLElement);
const forgetToken = find("#forget-token", HTMLButtonElement);
let current = new AbortController();

async function show() {
  current.abort();
  const { signal } = (current = new AbortController());
  const [path, query] = location.hash.slice(1).split("?");
  const route = ROUTES.find((route) => route.path.test(path)) ?? NOT_FOUND;
  document.title = `${route.title} · joulemux`;
  forgetToken.hidden = !token.value;
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.ariaCurrent = link.getAttribute("href") === route.tab ? "page" : null;
  }
  main.replaceChildren(loading("Loading"));
  let content;
  try {
    const id = decodeURIComponent(route.path.exec(path)?.[1] ?? "");
    content = await route.page({ id, query: new URLSearchParams(query), signal });
  } catch (error) {
    content = h("div", { class: "alone" }, h("h1", {}, route.title), problem(error, show));
  }
  if (signal.aborted) return;
  main.replaceChildren(content);
  /** @type {HTMLElement | null} */ (main.querySelector("input[type=password]"))?.focus();
}

function offerThemes() {
  const [theme, menu] = [new Setting("joulemux-theme", "localStorage"), find("#theme", HTMLSelectElement)];
  document.documentElement.dataset.theme = menu.value = theme.value;
  menu.addEventListener("change", () => {
    document.documentElement.dataset.theme = theme.value = menu.value;
    dispatchEvent(new Event("themechange"));
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => dispatchEvent(new Event("themechange")));
}

offerThemes();
addEventListener("hashchange", () => {
  main.focus({ preventScroll: true });
  show();
});
addEventListener("tokenchange", () => (forgetToken.hidden = !token.value));
// A file that misses its drop zone would otherwise replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (/** @type {DragEvent} */ (event).dataTransfer?.types.includes("Files")) event.preventDefault();
  });
}
forgetToken.addEventListener("click", () => {
  token.value = "";
  // The pages also hold what the token fetched.
  location.reload();
});
show();
