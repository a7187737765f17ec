// Builds bundle.js. With --check, it fails if the committed bundle is stale.
import { readFileSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { build } from "esbuild";

const here = fileURLToPath(new URL(".", import.meta.url));
const appReactPlugin = {
  name: "the App's own React",
  setup(bundler) {
    bundler.onResolve({ filter: /^react$/ }, ({ path }) => ({ path, namespace: "app" }));
    bundler.onLoad({ filter: /./, namespace: "app" }, () => ({ contents: "module.exports = window.React" }));
  },
};
const { outputFiles } = await build({
  absWorkingDir: here,
  entryPoints: ["index.tsx"],
  bundle: true,
  minify: true,
  write: false,
  loader: { ".css": "text" },
  plugins: [appReactPlugin],
});
const bundle = `${here}bundle.js`;
if (!process.argv.includes("--check")) {
  writeFileSync(bundle, outputFiles[0].text);
} else if (readFileSync(bundle, "utf8").replaceAll("\r\n", "\n") !== outputFiles[0].text) {
  console.error("panels/review/bundle.js is stale. Run: npm run build");
  process.exit(1);
}
