import React from "react";

const KEYS = [
  ["a to z", "flip that box between its class and background"],
  ["Enter", "show the rest of the page; at its end, take the other boxes as captioned"],
  ["Arrows, with Shift", "move; select a range"],
  ["Ctrl+A, ;", "select this group; the next group"],
  ["+ or =", "accept, as the suggested class"],
  ["1 to 9", "accept, as that class"],
  ["/", "type a class. Tab completes it"],
  ["- or Delete", "background"],
  ["0", "a known object"],
  [".", "right object, bad box"],
  ["Space", "the whole image: redraw the box, or draw a missed object"],
  [",", "find similar boxes"],
  ["Ctrl+Z, Ctrl+Y", "undo; redo"],
  ["Page Down", "skip this page"],
  ["[ and ]", "smaller and larger crops. Small ones come 52 to a page"],
  ["Escape", "back to the queue"],
];

const focus = (button: HTMLButtonElement | null) => button?.focus({ preventScroll: true });

export function Help({ close }: { close(): void }) {
  return (
    <div className="dm-dialog" role="dialog" aria-label="Keys">
      <dl>
        {KEYS.map(([keys, effect]) => (
          <React.Fragment key={keys}>
            <dt>{keys}</dt>
            <dd>{effect}</dd>
          </React.Fragment>
        ))}
      </dl>
      <button
        type="button"
        ref={focus}
        onClick={close}
        onKeyDown={(event) => event.key.match(/^(Escape|\?)$/) && close()}
      >
        Close
      </button>
    </div>
  );
}
