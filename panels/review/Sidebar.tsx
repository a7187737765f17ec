// Each class's progress, and the steps from a queue to a training set.
import React from "react";
import { type Count, PLUGIN } from "./client";
import type { Session } from "./session";

const STEPS = {
  rank: ["Find more", "Ranking"],
  sample: ["Accept in bulk", "Drawing a sample"],
  accept: ["Accept the rest", "Accepting"],
  complete: ["Complete the classes", "Searching the images"],
  check: ["Check the set", "Drawing a check"],
  promote: ["Promote", "Promoting"],
} as const;

function Step({ session, name }: { session: Session; name: keyof typeof STEPS }) {
  const [label, progressLabel] = STEPS[name];
  return (
    <button type="button" disabled={Boolean(session.busy)} onClick={() => session.runStep(name, progressLabel)}>
      {label}
    </button>
  );
}

function Form({ session, operator, label }: { session: Session; operator: string; label: string }) {
  const prompt = window.__foo__.usePromptOperatorInput();
  const open = () =>
    prompt(`${PLUGIN}/${operator}`, { key: session.connection.key }, { callback: () => session.restart() });
  return (
    <button type="button" onClick={open}>
      {label}
    </button>
  );
}

export function Sidebar({ session }: { session: Session }) {
  const renderRow = ({ name, count }: Count, digit?: number) => {
    const remaining = session.remaining[name];
    return (
      <button
        type="button"
        key={name}
        className="dm-class"
        title="List these"
        onClick={() => session.listReviewed(name)}
      >
        <kbd style={{ visibility: digit && digit < 10 ? "visible" : "hidden" }}>{digit ?? 0}</kbd>
        <span className="dm-grow">{name}</span>
        <span>{count.toLocaleString()}</span>
        {digit && remaining !== undefined && (
          <small>
            <progress value={count} max={count + remaining} /> about {remaining.toLocaleString()} left
          </small>
        )}
      </button>
    );
  };
  return (
    <aside>
      <nav data-cy="dualmem-classes">
        {session.status?.classes.map((entry, index) => renderRow(entry, index + 1))}
        {session.status?.others.map((entry) => renderRow(entry))}
      </nav>
      <Step session={session} name="rank" />
      <Step session={session} name="sample" />
      <Step session={session} name="complete" />
      <Step session={session} name="check" />
      <Step session={session} name="promote" />
      <Form session={session} operator="export_training_set" label="Export" />
    </aside>
  );
}

/** Replaces a page that has no boxes. */
export function NextStep({ session, check }: { session: Session; check(): void }) {
  const { status } = session;
  if (!status) return null;
  const images = status.images_to_check.length;
  const renderAction = () => {
    if (status.waiting) {
      return (
        <button type="button" onClick={() => session.restart()}>
          Look again
        </button>
      );
    }
    if (images) {
      return (
        <button type="button" onClick={check}>
          See the {images} whole images (Enter)
        </button>
      );
    }
    if (status.purpose === "audit") return <Form session={session} operator="audit" label="Calibrate, or draw more" />;
    const next = { "": "rank", bulk: "accept", complete: "check", check: "promote" } as const;
    return <Step session={session} name={next[status.purpose]} />;
  };
  const message = status.queued ? "This queue is done." : "The queue is empty.";
  return (
    <div className="dm-centre">
      <p>{status.waiting ? "The rest of the queue was skipped, or is with other reviewers." : message}</p>
      {renderAction()}
    </div>
  );
}
