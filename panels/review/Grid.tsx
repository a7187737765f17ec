// A page of crops, by group. Each has a letter key that toggles its decision.
import React from "react";
import type { Tile } from "./client";
import { formatVerdict, type Session } from "./session";

export const LETTERS = [..."abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"];

type Props = {
  session: Session;
  tileSize: number;
  first: number;
  last: number;
  cursor: number;
  toggleVerdict(index: number): void;
  moveTo(index: number, isExtending?: boolean): void;
  selectGroup(tile: Tile): void;
  open(): void;
};

/** Returns the index of the tile that an arrow key moves to, by the tiles' screen positions. */
export function findNeighbor(root: HTMLElement | null, index: number, arrow: string): number {
  if (arrow === "ArrowLeft" || arrow === "ArrowRight") return index + (arrow === "ArrowLeft" ? -1 : 1);
  const frames = Array.from(root?.querySelectorAll(".dm-tile") ?? [], (tile) => tile.getBoundingClientRect());
  const current = frames[index];
  if (!current) return index;
  const direction = arrow === "ArrowUp" ? -1 : 1;
  const distances = frames.map(({ x, y }) => {
    const offset = (y - current.y) * direction;
    return offset > 1 ? 100 * offset + Math.abs(x - current.x) : Infinity;
  });
  const nearest = Math.min(...distances);
  return nearest === Infinity ? index : distances.indexOf(nearest);
}

/** Returns the first tile that the grid's bottom edge clips, if the grid can scroll further. */
export function findFirstUnseen(root: HTMLElement | null): Element | undefined {
  const grid = root?.querySelector(".dm-grid");
  if (!grid || grid.scrollHeight - grid.scrollTop - grid.clientHeight < 2) return undefined;
  const { top, bottom } = grid.getBoundingClientRect();
  return Array.from(grid.children).find((tile) => {
    const frame = tile.getBoundingClientRect();
    return frame.bottom > bottom + 1 && frame.top > top + 1;
  });
}

const keepInView = (element: HTMLElement | null) => element?.scrollIntoView({ block: "nearest" });

export function Grid({ session, tileSize, first, last, cursor, toggleVerdict, moveTo, selectGroup, open }: Props) {
  const { tiles } = session.page;
  return (
    <div className="dm-grid" style={{ gridTemplateColumns: `repeat(auto-fill, minmax(${tileSize}px, 1fr))` }}>
      {tiles.map((tile, index) => {
        const decision = session.getVerdict(tile);
        const shown = decision ?? tile.likely;
        const members = tiles.filter((other) => other.group === tile.group);
        return (
          <div
            key={tile.id}
            className="dm-tile"
            ref={index === cursor ? keepInView : undefined}
            data-cy="dualmem-tile"
            data-id={tile.id}
            data-image={tile.sample_id}
            data-box={tile.bounding_box.join()}
            data-verdict={shown.verdict}
            data-given={Boolean(decision)}
            data-selected={first <= index && index <= last}
          >
            <span className="dm-group">
              {members[0] === tile && (
                <button type="button" tabIndex={-1} title="Select this group" onClick={() => selectGroup(tile)}>
                  {tile.group} ({members.length})
                </button>
              )}
            </span>
            <button
              type="button"
              tabIndex={-1}
              className="dm-crop"
              onClick={(event) => moveTo(index, event.shiftKey)}
              onDoubleClick={open}
            >
              <img src={tile.picture} alt={`Box ${LETTERS[index]}`} draggable={false} />
              <kbd>{LETTERS[index]}</kbd>
            </button>
            <button
              type="button"
              tabIndex={-1}
              className="dm-caption"
              title="Flip"
              onClick={() => toggleVerdict(index)}
            >
              <span data-cy="dualmem-caption">{formatVerdict(shown)}</span>
              <small>{decision ? "✓" : tile.chance === null ? "" : `${Math.round(100 * tile.chance)}%`}</small>
            </button>
          </div>
        );
      })}
    </div>
  );
}
