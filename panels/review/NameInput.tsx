// A class name input with autocompletion. A new name that resembles an existing one needs one confirmation.
import React, { useState } from "react";
import { callServer } from "./client";
import type { Session } from "./session";

type Props = {
  session: Session;
  title: string;
  submitVerdict(verdict: "novel" | "known", name: string): void;
  close(): void;
};

const focus = (input: HTMLInputElement | null) => input?.focus();

export function NameInput({ session, title, submitVerdict, close }: Props) {
  const [typed, setTyped] = useState("");
  const [index, setIndex] = useState(-1);
  const [similarNames, setSimilarNames] = useState<string[] | null>(null);
  const query = typed.trim().toLowerCase();
  const datasetNames = session.status?.own_names ?? [];
  const matches = (session.status?.names ?? []).filter((name) => name.toLowerCase().includes(query));
  const suggestions = similarNames ?? matches.slice(0, 7);

  const submit = async (verdict: "novel" | "known", picked = suggestions[index]) => {
    const name = picked ?? typed.trim();
    if (!name) return;
    if (!picked && !similarNames && !datasetNames.includes(name)) {
      const request = callServer<{ names: string[] }>(session.connection, "similar_names", {
        name,
        names: datasetNames,
      });
      const { names } = await request.catch(() => ({ names: [] }));
      if (names.length) return setSimilarNames(names);
    }
    submitVerdict(verdict, name);
    close();
    session.refreshStatus();
  };
  const onKeyDown = (event: React.KeyboardEvent) => {
    const commands: Record<string, () => void> = {
      Enter: () => submit(event.ctrlKey || event.metaKey ? "known" : "novel"),
      Escape: close,
      Tab: () => setTyped(suggestions[Math.max(index, 0)] ?? typed),
      ArrowDown: () => setIndex(Math.min(index + 1, suggestions.length - 1)),
      ArrowUp: () => setIndex(Math.max(index - 1, -1)),
    };
    event.stopPropagation();
    if (event.nativeEvent.isComposing || !commands[event.key]) return;
    event.preventDefault();
    commands[event.key]?.();
  };
  const onChange = (event: React.ChangeEvent<HTMLInputElement>) => {
    setTyped(event.target.value);
    setIndex(-1);
    setSimilarNames(null);
  };
  return (
    <div className="dm-dialog" role="dialog" aria-label={title}>
      <b>{title}</b>
      <input placeholder="Class name" ref={focus} value={typed} onChange={onChange} onKeyDown={onKeyDown} />
      {similarNames && <p>Is it one of these? Press Enter again to keep your name.</p>}
      {suggestions.map((name, n) => (
        <button type="button" key={name} data-selected={n === index} onClick={() => submit("novel", name)}>
          {name}
        </button>
      ))}
      <footer>
        <button type="button" onClick={() => submit("novel")}>
          Accept (Enter)
        </button>
        <button type="button" onClick={() => submit("known")}>
          Known (Ctrl+Enter)
        </button>
        <button type="button" onClick={close}>
          Cancel
        </button>
      </footer>
    </div>
  );
}
