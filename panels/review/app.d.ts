// The globals that the FiftyOne App exposes to plugins.
declare module "*.css" {
  const text: string;
  export default text;
}

interface Window {
  __fop__: { registerComponent(registration: object): void; PluginComponentType: { Panel: number } };
  __fos__: { useCurrentDatasetName(): string };
  __fou__: { getFetchFunction(): (method: string, path: string, body: object) => Promise<unknown> };
  __foo__: { usePromptOperatorInput(): (uri: string, params?: object, options?: { callback(): void }) => void };
}
