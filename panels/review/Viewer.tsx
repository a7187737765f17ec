// The full image with its boxes, where the reviewer redraws a box or draws a missed object.
import React, { useEffect, useRef, useState } from "react";
import {
  callServer,
  createId,
  type FullImage,
  getErrorMessage,
  getLocation,
  type NormalizedBox,
  type Tile,
} from "./client";
import { NameInput } from "./NameInput";
import type { Session } from "./session";

type Props = { session: Session; sampleId: string; tile?: Tile; isCheck?: boolean; close(): void };
type Point = [number, number];
type Draft = { box: NormalizedBox; isNew: boolean };

const FULL_IMAGE: NormalizedBox = [0, 0, 1, 1];
const ARROWS: Record<string, Point> = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const clamp = (value: number) => Math.max(0, Math.min(value, 1));

function createBox([x0, y0]: Point, [x1, y1]: Point): NormalizedBox {
  return [Math.min(x0, x1), Math.min(y0, y1), Math.abs(x1 - x0), Math.abs(y1 - y0)];
}

function expandBox([x, y, width, height]: NormalizedBox): NormalizedBox {
  const margin = Math.max(width, height);
  return createBox([clamp(x - margin), clamp(y - margin)], [clamp(x + width + margin), clamp(y + height + margin)]);
}

export function Viewer({ session, sampleId, tile, isCheck, close }: Props) {
  const [image, setImage] = useState<FullImage | null>(null);
  const [errorMessage, setErrorMessage] = useState("");
  const [draft, setDraft] = useState<Draft | null>(null);
  const [isNaming, setNaming] = useState(false);
  const [isZoomed, setZoomed] = useState(false);
  const start = useRef<Point | null>(null);
  const root = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const loading = session.outbox
      .flush()
      .then(() => callServer<FullImage>(session.connection, "image", { sample_id: sampleId }));
    loading.then(setImage, (error) => setErrorMessage(getErrorMessage(error)));
  }, [session, sampleId]);
  useEffect(() => {
    if (!isNaming) root.current?.focus();
  }, [isNaming]);

  const store = (verdict: "novel" | "known", name: string) => {
    if (!draft) return;
    const drawn = { id: createId(), sample_id: sampleId, bounding_box: draft.box, verdict, name };
    if (draft.isNew || !tile) {
      session.judge([], [drawn]);
    } else {
      session.judge([[tile, { verdict: "bad box", name }]], [{ ...drawn, replaces: getLocation(tile) }]);
      close();
    }
    setDraft(null);
  };
  const saveDraft = () => {
    const name = tile && !draft?.isNew && (session.getVerdict(tile)?.name ?? tile.name);
    if (name) store("novel", name);
    else setNaming(true);
  };
  const confirm = () => {
    const isLast = !isCheck || session.status?.images_to_check.length === 1;
    session.confirm(sampleId);
    if (isLast) close();
  };
  const moveDraft = ([right, down]: Point, isResizing: boolean) => {
    const from = draft ?? (tile && { box: tile.bounding_box, isNew: false });
    if (!from) return;
    const [x, y, width, height] = from.box;
    const [dx, dy] = [(right * width) / 20, (down * height) / 20];
    const corner: Point = isResizing ? [x, y] : [clamp(x + dx), clamp(y + dy)];
    setDraft({ ...from, box: createBox(corner, [clamp(x + width + dx), clamp(y + height + dy)]) });
  };
  const onKeyDown = (event: React.KeyboardEvent) => {
    const arrow = ARROWS[event.key];
    const name = /^[1-9]$/.test(event.key) && session.status?.classes[Number(event.key) - 1]?.name;
    const commands: Record<string, () => void> = {
      Escape: () => (draft ? setDraft(null) : close()),
      " ": close,
      Enter: () => (draft ? saveDraft() : isCheck && confirm()),
      "/": () => setNaming(Boolean(draft)),
      n: () => setDraft({ box: [0.4, 0.4, 0.2, 0.2], isNew: true }),
      z: () => (event.ctrlKey || event.metaKey ? session.undo() : setZoomed(!isZoomed)),
    };
    if (arrow) moveDraft(arrow, event.shiftKey);
    else if (name) store("novel", name);
    else if (commands[event.key]) commands[event.key]?.();
    else return;
    event.preventDefault();
  };

  const renderCanvas = ({ width, height, picture, boxes }: FullImage) => {
    const toPixels = ([x, y, boxWidth, boxHeight]: NormalizedBox) => ({
      x: x * width,
      y: y * height,
      width: boxWidth * width,
      height: boxHeight * height,
    });
    const view = toPixels(isZoomed && tile ? expandBox(tile.bounding_box) : FULL_IMAGE);
    const getPoint = ({ clientX, clientY, currentTarget }: React.PointerEvent<SVGSVGElement>): Point => {
      const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(currentTarget.getScreenCTM()?.inverse());
      return [clamp(x / width), clamp(y / height)];
    };
    const begin = (event: React.PointerEvent<SVGSVGElement>) => {
      event.currentTarget.setPointerCapture(event.pointerId);
      start.current = getPoint(event);
    };
    const drag = (event: React.PointerEvent<SVGSVGElement>) => {
      const box = start.current && createBox(start.current, getPoint(event));
      if (box && Math.min(box[2] * width, box[3] * height) > 2) setDraft({ box, isNew: event.shiftKey || !tile });
    };
    const drawn = session.drawn
      .filter((box) => box.sample_id === sampleId)
      .map((box) => ({ ...box, kind: "accepted" }));
    const others = [...boxes.filter(({ id }) => id !== tile?.id && !session.wasDrawnHere(id)), ...drawn];
    return (
      <svg
        aria-label="The whole image"
        viewBox={Object.values(view).join(" ")}
        fontSize={view.height / 36}
        onPointerDown={begin}
        onPointerMove={drag}
        onPointerUp={() => Object.assign(start, { current: null })}
      >
        <image href={picture} width={width} height={height} />
        {others.map(({ id, kind, name, bounding_box }) => (
          <g key={id} data-kind={kind}>
            <rect {...toPixels(bounding_box)} />
            <text x={toPixels(bounding_box).x} y={toPixels(bounding_box).y} dy="1em">
              {name}
            </text>
          </g>
        ))}
        {tile && <rect data-kind="own" {...toPixels(tile.bounding_box)} />}
        {draft && <rect data-kind="draft" {...toPixels(draft.box)} />}
      </svg>
    );
  };
  const idle = tile
    ? "Drag to redraw the box, or use the arrows, with Shift to resize. Shift+drag or n: a missed object. z zooms."
    : "Draw each object of your classes that has no box. Then press Enter.";
  return (
    <div className="dm-viewer" role="dialog" aria-label="Whole image" tabIndex={-1} ref={root} onKeyDown={onKeyDown}>
      <header>
        <b>{image?.file}</b>
        <span className="dm-grow">
          {draft ? "Enter keeps it, a digit or / gives its class, and Escape drops it." : idle}
        </span>
        <button type="button" onClick={draft ? saveDraft : confirm}>
          {draft ? "Keep the box" : "Nothing is missing"}
        </button>
        <button type="button" onClick={close}>
          Close
        </button>
      </header>
      {image ? renderCanvas(image) : <p className="dm-centre">{errorMessage || "Loading"}</p>}
      {isNaming && (
        <NameInput
          session={session}
          title="Class of the drawn box"
          submitVerdict={store}
          close={() => setNaming(false)}
        />
      )}
    </div>
  );
}
