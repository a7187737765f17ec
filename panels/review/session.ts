// One browser's state: the current page, the prefetched pages, its review decisions, and its undo and redo stacks.
import {
  type Connection,
  callServer,
  createId,
  type Drawn,
  formatBoxCount,
  getErrorMessage,
  getLocation,
  type Status,
  type Tile,
  type Verdict,
} from "./client";
import { Outbox } from "./outbox";

export type Page = { tiles: Tile[]; title?: string; more?: () => void };
type Action = { id: string; page: Page; verdicts: [Tile, Verdict][]; before: (Verdict | null)[]; drawn: Drawn[] };

const RANKING_TIMEOUT_MS = 4000;
const HEARTBEAT_MS = 45_000;

export class Session {
  page: Page = { tiles: [] };
  status: Status | null = null;
  remaining: Record<string, number> = {};
  message = "";
  busy = "";
  pageSize = 26;
  drawn: Drawn[] = [];
  readonly outbox: Outbox;
  private prefetched: Page[] = [];
  private loading: Promise<void> | null = null;
  private skipRankingWait = () => {};
  private generation = 0;
  private heartbeat = 0;
  private readonly decisions = new Map<string, Verdict | null>();
  private readonly undoStack: Action[] = [];
  private redoStack: Action[] = [];

  constructor(
    readonly connection: Connection,
    private readonly rerender: () => void,
  ) {
    this.outbox = new Outbox(connection, rerender);
  }

  open() {
    this.heartbeat = window.setInterval(() => this.refreshStatus(), HEARTBEAT_MS);
    this.restart();
  }

  close() {
    clearInterval(this.heartbeat);
    this.generation++;
    callServer(this.connection, "page", { size: 0 }).catch(() => {}); // releases its lease, which would otherwise expire
  }

  getVerdict(tile: Tile): Verdict | null {
    const local = this.decisions.get(tile.id);
    return local === undefined ? tile.given : local;
  }

  /** If true, `drawn` is more current than the boxes of a previously loaded image. */
  wasDrawnHere(id: string): boolean {
    return [...this.undoStack, ...this.redoStack].some((action) => action.drawn.some((box) => box.id === id));
  }

  judge(verdicts: [Tile, Verdict][], drawn: Drawn[] = []) {
    if (!verdicts.length && !drawn.length) return;
    this.redoStack = [];
    this.message = "";
    this.apply({ id: "", page: this.page, verdicts, before: [], drawn });
  }

  private apply(action: Action) {
    action.id = createId();
    action.before = action.verdicts.map(([tile]) => this.getVerdict(tile));
    const replaced = new Set(action.drawn.map((box) => box.replaces?.id));
    const local = action.verdicts.filter(([tile]) => !replaced.has(tile.id));
    const verdicts = local.map(([tile, verdict]) => ({ ...getLocation(tile), ...verdict }));
    this.outbox.post("save", { action: action.id, verdicts, drawn: action.drawn });
    for (const [tile, verdict] of action.verdicts) this.decisions.set(tile.id, verdict);
    this.drawn = [...this.drawn, ...action.drawn];
    this.undoStack.push(action);
    this.rerender();
  }

  undo() {
    const action = this.undoStack.pop();
    if (!action) return this.undoStoredAction();
    const ids = [...action.verdicts.map(([tile]) => tile.id), ...action.drawn.map((box) => box.id)];
    this.outbox.post("undo", { action: action.id, ids });
    for (const [n, [tile]] of action.verdicts.entries()) this.decisions.set(tile.id, action.before[n] ?? null);
    this.drawn = this.drawn.filter((box) => !action.drawn.includes(box));
    this.redoStack.push(action);
    this.show(action.page, `Undid ${describeAction(action)}.`);
  }

  redo() {
    const action = this.redoStack.pop();
    if (!action) return this.showMessage("There is nothing to redo.");
    this.apply(action);
    this.show(action.page, `Redid ${describeAction(action)}.`);
  }

  private undoStoredAction() {
    this.runTask("Undoing", async () => {
      const { tiles, count } = await callServer<{ tiles: Tile[]; count: number }>(this.connection, "undo_latest");
      for (const tile of tiles) this.decisions.delete(tile.id);
      this.show({ tiles, title: "Undone" }, `Undid your last action, on ${formatBoxCount(count)}.`);
    });
  }

  /** Shows `page`. The page that it replaces comes next, if it has unreviewed boxes. */
  private show(page: Page, message = "") {
    const hasPending = this.page.tiles.some((tile) => !this.getVerdict(tile));
    if (page !== this.page && hasPending && !this.page.title) this.prefetched.unshift(this.page);
    this.prefetched = this.prefetched.filter((other) => other !== page);
    this.page = page;
    this.showMessage(message);
  }

  showMessage(message: string) {
    this.message = message;
    this.rerender();
  }

  /** Records the default decision for each unreviewed box, and shows the next page. */
  finishPage() {
    if (this.busy) return;
    const waiting = this.page.tiles.filter((tile) => !this.getVerdict(tile));
    this.judge(waiting.map((tile) => [tile, tile.likely]));
    if (this.page.more) this.page.more();
    else this.showNextPage();
  }

  async showNextPage() {
    const generation = this.generation;
    if (!this.prefetched.length) {
      this.page = { tiles: [] };
      this.busy = "Loading the next boxes";
      this.rerender();
      this.skipRankingWait();
      await this.loading;
      if (!this.prefetched.length) await this.prefetchPage(true);
      if (generation !== this.generation) return;
      this.busy = "";
    }
    this.page = this.prefetched.shift() ?? { tiles: [] };
    this.rerender();
    if (this.page.tiles.length && !this.prefetched.length) this.prefetchPage(false);
  }

  /** Re-ranks, then prefetches a page. Unless `waitsForRanking`, it waits at most RANKING_TIMEOUT_MS for the ranker. */
  private prefetchPage(waitsForRanking: boolean): Promise<void> {
    const generation = this.generation;
    const load = async () => {
      await this.outbox.flush();
      const ranking = callServer<{ left?: Record<string, number> }>(this.connection, "learn", {
        showing: this.page.tiles.length,
      })
        .then((result) => Object.assign(this, { remaining: result.left ?? this.remaining }))
        .catch((error) => this.showMessage(getErrorMessage(error)));
      const timeout = new Promise<void>((resolve) => {
        this.skipRankingWait = resolve;
        setTimeout(resolve, RANKING_TIMEOUT_MS);
      });
      await (waitsForRanking ? ranking : Promise.race([ranking, timeout]));
      await this.fetchPage(generation);
      ranking.then(() => this.refreshStatus());
    };
    this.loading = load().catch((error) => this.showMessage(getErrorMessage(error)));
    return this.loading;
  }

  private async fetchPage(generation: number) {
    const showing = [this.page, ...this.prefetched].flatMap((page) => page.tiles);
    await this.outbox.flush();
    const page = await callServer<Page>(this.connection, "page", {
      size: this.pageSize,
      showing: showing.map(getLocation),
    });
    const tiles = page.tiles.filter((tile) => !this.decisions.get(tile.id));
    if (generation === this.generation && tiles.length) this.prefetched.push({ tiles });
  }

  async refreshStatus() {
    await this.outbox.flush();
    try {
      this.status = await callServer<Status>(this.connection, "status");
      this.rerender();
    } catch (error) {
      this.showMessage(getErrorMessage(error));
    }
  }

  /** Reloads from the top of the current queue. */
  restart() {
    return this.runTask("Loading", async () => {
      const generation = ++this.generation;
      this.prefetched = [];
      this.loading = null;
      this.page = { tiles: [] };
      await this.fetchPage(generation);
      this.page = this.prefetched.shift() ?? this.page;
      this.refreshStatus();
      if (this.page.tiles.length) this.prefetchPage(false);
    });
  }

  runStep(name: string, message: string) {
    this.runTask(message, async () => {
      await this.loading;
      this.message = (await callServer<{ said: string }>(this.connection, "step", { name })).said;
      if (name === "accept") this.undoStack.length = 0; // so that the next undo reverts the bulk accept
      await this.restart();
    });
  }

  listReviewed(title: string, skip = 0) {
    this.runTask("Loading", async () => {
      const size = this.pageSize;
      const { tiles, total } = await callServer<{ tiles: Tile[]; total: number }>(this.connection, "reviewed", {
        title,
        size,
        skip,
      });
      const end = skip + tiles.length;
      const more = end < total ? () => this.listReviewed(title, end) : undefined;
      for (const tile of tiles) this.decisions.delete(tile.id);
      this.show({ tiles, more, title: `Reviewed as ${title}: ${Math.min(skip + 1, end)} to ${end} of ${total}` });
    });
  }

  search(query: { text: string } | { like: string }) {
    this.runTask("Searching", async () => {
      const { tiles } = await callServer<Page>(this.connection, "search", { size: this.pageSize, ...query });
      this.show({
        tiles,
        title: `Unreviewed boxes most similar to ${"text" in query ? query.text : "that box"}`,
      });
    });
  }

  confirm(sampleId: string) {
    this.outbox.post("confirm", { sample_id: sampleId });
    if (this.status) this.status.images_to_check = this.status.images_to_check.filter((id) => id !== sampleId);
    this.showMessage("The image is confirmed, and finished.");
  }

  private async runTask(message: string, task: () => Promise<void>) {
    this.busy = message;
    this.rerender();
    try {
      await this.outbox.flush();
      await task();
    } catch (error) {
      this.message = getErrorMessage(error);
    }
    this.busy = "";
    this.rerender();
  }
}

export const formatVerdict = ({ verdict, name }: Verdict) =>
  verdict === "novel" ? (name ?? "novel, no name") : [verdict, name].filter(Boolean).join(": ");

function describeAction(action: Action): string {
  const verdicts = action.drawn.length ? action.drawn : action.verdicts.map(([, verdict]) => verdict);
  const labels = [...new Set(verdicts.map(formatVerdict))].join(", ");
  return `${action.drawn.length ? "the drawing" : "the verdict"} of ${formatBoxCount(verdicts.length)} (${labels})`;
}
