// A persistent queue of write requests. Each stays in localStorage until the server has stored it, so it survives a
// reload or a server restart. The requests are idempotent.
import { type Connection, callServer, getErrorMessage, ValidationError } from "./client";

/** The format in localStorage. */
type StoredRequest = { desk: Connection; call: string; parts: object };
const PREFIX = "dualmem.outbox.";
const RETRY_MS = 1500;

export class Outbox {
  failure = "";
  isRejected = false;
  private sending: Promise<void> | null = null;
  private requestCount = 0;

  constructor(
    private readonly connection: Connection,
    private readonly onChange: () => void,
  ) {}

  private get prefix() {
    return `${PREFIX}${JSON.stringify(this.connection.dataset)}.`;
  }

  private keys(): string[] {
    return Object.keys(localStorage)
      .filter((key) => key.startsWith(this.prefix))
      .sort();
  }

  get size(): number {
    return this.keys().length;
  }

  post(call: string, args: object) {
    const order = `${Date.now()}.${String(this.requestCount++).padStart(6, "0")}.${this.connection.browser}`;
    const request: StoredRequest = { desk: this.connection, call, parts: args };
    localStorage.setItem(this.prefix + order, JSON.stringify(request));
    this.flush();
  }

  /** Resolves when all requests are stored. */
  flush(): Promise<void> {
    this.sending ??= this.send().finally(() => {
      this.sending = null;
      this.onChange();
    });
    return this.sending;
  }

  /** Only the reviewer discards a rejected request. */
  discardFirst() {
    localStorage.removeItem(this.keys()[0] ?? "");
  }

  private async send() {
    for (let key = this.keys()[0]; key; key = this.keys()[0]) {
      try {
        const request: StoredRequest = JSON.parse(localStorage.getItem(key) ?? "null");
        if (request) await callServer(request.desk, request.call, request.parts);
        localStorage.removeItem(key);
      } catch (error) {
        this.isRejected = error instanceof ValidationError;
        this.failure = this.isRejected ? getErrorMessage(error) : "The server or its database does not respond.";
        this.onChange();
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
        continue;
      }
      this.failure = "";
      this.onChange();
    }
    this.failure = "";
  }
}
