// The main view: connects the session to the grid, the sidebar and the dialogs, and handles keyboard input.
import React, { useEffect, useLayoutEffect, useReducer, useRef, useState } from "react";
import { createId, formatBoxCount, type Tile, type Verdict } from "./client";
import { findFirstUnseen, findNeighbor, Grid, LETTERS } from "./Grid";
import { Help } from "./Help";
import { NameInput } from "./NameInput";
import { NextStep, Sidebar } from "./Sidebar";
import { Session } from "./session";
import { useStored } from "./stored";
import { Viewer } from "./Viewer";

type Props = { dataset: string; run: string; reviewer: string; children: React.ReactNode };
type Dialog = "" | "help" | "name" | "image" | "check";
const TILE_SIZES = { min: 72, max: 240, step: 24, dense: 100 };

export function Board({ dataset, run, reviewer, children }: Props) {
  const [, rerender] = useReducer((count: number) => count + 1, 0);
  const [session] = useState(() => new Session({ dataset, key: run, reviewer, browser: createId() }, rerender));
  const [tileSize, setTileSize] = useStored("side", 104);
  const [span, setSpan] = useState({ page: session.page, anchor: 0, cursor: 0 });
  const [dialog, setDialog] = useState<Dialog>("");
  const root = useRef<HTMLDivElement>(null);
  session.pageSize = tileSize < TILE_SIZES.dense ? LETTERS.length : LETTERS.length / 2;
  useEffect(() => {
    const close = () => session.close();
    session.open();
    window.addEventListener("pagehide", close);
    return () => {
      window.removeEventListener("pagehide", close);
      close();
    };
  }, [session]);
  useEffect(() => {
    if (!dialog) root.current?.focus();
  }, [dialog]);

  const [hasUnseen, setHasUnseen] = useState(false);
  const updateHasUnseen = () => setHasUnseen(Boolean(findFirstUnseen(root.current)));
  useLayoutEffect(updateHasUnseen);

  const { page, status, outbox } = session;
  const { tiles } = page;
  const { anchor, cursor } = span.page === page ? span : { anchor: 0, cursor: 0 };
  const [first, last] = [Math.min(anchor, cursor), Math.max(anchor, cursor)];
  const selected = tiles.slice(first, last + 1);
  const unreviewed = tiles.filter((tile) => !session.getVerdict(tile));
  const current = tiles[cursor];
  const toCheck = status?.images_to_check[0];

  const moveTo = (index: number, isExtending = false) => {
    const bounded = Math.max(0, Math.min(index, tiles.length - 1));
    setSpan({ page, anchor: isExtending ? anchor : bounded, cursor: bounded });
  };
  const submitVerdict = (getVerdict: (tile: Tile) => Verdict) => {
    session.judge(selected.map((tile) => [tile, getVerdict(tile)]));
    moveTo(last + 1);
  };
  const submitToAll = (verdict: Verdict["verdict"], name: string | null = null) =>
    submitVerdict(() => ({ verdict, name }));
  const toggleVerdict = (index: number) => {
    const tile = tiles[index];
    if (!tile) return;
    const isFlipped = session.getVerdict(tile)?.verdict === tile.opposite.verdict;
    session.judge([[tile, isFlipped ? tile.likely : tile.opposite]]);
    moveTo(index);
  };
  const selectGroup = (tile: Tile | undefined) => {
    const members = tiles.flatMap((other, index) => (other.group === tile?.group ? [index] : []));
    setSpan({ page, anchor: members.at(-1) ?? 0, cursor: members[0] ?? 0 });
  };
  const advancePage = () => {
    const unseen = findFirstUnseen(root.current); // a box that was never on the screen must not get a default decision
    if (!unseen) return session.finishPage();
    unseen.scrollIntoView({ block: "start" });
    moveTo(tiles.findIndex((tile) => tile.id === unseen.getAttribute("data-id")));
  };
  const resize = (change: number) => setTileSize(Math.max(TILE_SIZES.min, Math.min(tileSize + change, TILE_SIZES.max)));

  const getCommand = ({ key, shiftKey, ctrlKey, metaKey, altKey }: React.KeyboardEvent): (() => void) | undefined => {
    if ((ctrlKey || metaKey) && !altKey) {
      const lowerKey = key.toLowerCase();
      if (lowerKey === "y" || (lowerKey === "z" && shiftKey)) return () => session.redo();
      if (lowerKey === "a") return () => selectGroup(current);
      return lowerKey === "z" ? () => session.undo() : undefined;
    }
    if (key.startsWith("Arrow")) return () => moveTo(findNeighbor(root.current, cursor, key), shiftKey);
    if (/^[a-z]$/i.test(key))
      return () => toggleVerdict(LETTERS.indexOf(shiftKey ? key.toUpperCase() : key.toLowerCase()));
    const name = /^[1-9]$/.test(key) && status?.classes[Number(key) - 1]?.name;
    if (name) return () => submitToAll("novel", name);
    const accept = () => submitVerdict((tile) => ({ verdict: "novel", name: tile.name }));
    const commands: Record<string, () => void> = {
      Enter: () => (tiles.length || !toCheck ? advancePage() : setDialog("check")),
      "+": accept,
      "=": accept,
      "-": () => submitToAll("background"),
      Delete: () => submitToAll("background"),
      "0": () => submitToAll("known"),
      ".": () => submitVerdict((tile) => ({ verdict: "bad box", name: session.getVerdict(tile)?.name ?? tile.name })),
      "/": () => setDialog(current ? "name" : ""),
      " ": () => setDialog(current ? "image" : ""),
      ",": () => current && session.search({ like: current.id }),
      ";": () => selectGroup(tiles[last + 1] ?? tiles[0]),
      "[": () => resize(-TILE_SIZES.step),
      "]": () => resize(TILE_SIZES.step),
      "?": () => setDialog("help"),
      Escape: () => (page.title ? session.showNextPage() : moveTo(cursor)),
      PageDown: () => session.showNextPage(),
    };
    return commands[key];
  };
  const onKeyDown = (event: React.KeyboardEvent) => {
    const isOnButton = event.target instanceof HTMLButtonElement && ["Enter", " "].includes(event.key);
    const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
    const command = dialog || isTyping || isOnButton ? undefined : getCommand(event);
    if (command || dialog || isTyping) event.stopPropagation(); // the App has shortcuts of its own
    if (!command) return;
    event.preventDefault();
    if (!(event.repeat && event.key === "Enter")) command();
  };
  const search = (event: React.KeyboardEvent<HTMLInputElement>) => {
    if (event.key !== "Enter" || !event.currentTarget.value.trim()) return;
    session.search({ text: event.currentTarget.value.trim() });
    root.current?.focus();
  };
  const keepFocus = (event: React.MouseEvent) => {
    if (!dialog && event.target instanceof Element && event.target.closest("button")) root.current?.focus();
  };
  const close = () => setDialog("");

  return (
    <div className="dm-board" role="application" tabIndex={-1} ref={root} onKeyDown={onKeyDown} onClick={keepFocus}>
      <header>
        <span data-cy="dualmem-saved" className={outbox.failure ? "dm-failed" : "dm-faint"}>
          {outbox.failure ? `Not saved yet, trying again. ${outbox.failure}` : outbox.size ? "Saving" : "All saved"}
        </span>
        {outbox.failure && outbox.isRejected && (
          <button type="button" onClick={() => outbox.discardFirst()}>
            Discard that action
          </button>
        )}
        <span className="dm-grow" />
        <input placeholder="Search the queue" onKeyDown={search} />
        <input
          type="range"
          aria-label="Size"
          min={TILE_SIZES.min}
          max={TILE_SIZES.max}
          value={tileSize}
          onChange={(event) => setTileSize(Number(event.target.value))}
          onPointerUp={() => root.current?.focus()}
        />
        <button type="button" onClick={() => session.undo()}>
          Undo
        </button>
        <button type="button" onClick={() => setDialog("help")}>
          Keys (?)
        </button>
        {children}
      </header>
      <Sidebar session={session} />
      <main onScrollCapture={updateHasUnseen}>
        <p className="dm-said" data-cy="dualmem-said" role="status">
          {[session.busy && `${session.busy}…`, session.message, page.title, status?.instruction]
            .filter(Boolean)
            .join(" ") || "A box's letter flips it between object and background, and / renames it. Then Enter."}
        </p>
        <Grid
          {...{ session, tileSize, first, last, cursor, toggleVerdict, moveTo, selectGroup }}
          open={() => setDialog("image")}
        />
        {tiles.length > 0 && (
          <button type="button" className="dm-main" onClick={advancePage}>
            {hasUnseen
              ? "Show the rest of the page"
              : `Take ${formatBoxCount(unreviewed.length)} as captioned, and go on`}{" "}
            (Enter)
          </button>
        )}
        {!tiles.length && !session.busy && <NextStep session={session} check={() => setDialog("check")} />}
      </main>
      {dialog === "help" && <Help close={close} />}
      {dialog === "name" && (
        <NameInput
          session={session}
          title={`Class of ${formatBoxCount(selected.length)}`}
          submitVerdict={submitToAll}
          close={close}
        />
      )}
      {dialog === "image" && current && (
        <Viewer key={current.id} session={session} sampleId={current.sample_id} tile={current} close={close} />
      )}
      {dialog === "check" && toCheck && (
        <Viewer key={toCheck} session={session} sampleId={toCheck} close={close} isCheck />
      )}
    </div>
  );
}
