import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["vendor", "test-results"] },
  js.configs.recommended,
  {
    rules: {
      eqeqeq: ["error", "always", { null: "ignore" }],
      "no-var": "error",
      "prefer-const": "error",
      "max-lines-per-function": ["error", { max: 70 }],
    },
  },
  { files: ["src/**"], languageOptions: { globals: globals.browser } },
  // A test also holds functions that run in the page.
  { files: ["*.js", "tests/**"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
