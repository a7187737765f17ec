// The Review panel's entry point: selects the reviewer and the run.
import React, { useCallback, useEffect, useState } from "react";
import { Board } from "./Board";
import { callServer, getErrorMessage, PLUGIN } from "./client";
import { useStored } from "./stored";
import style from "./style.css";

function Review() {
  const dataset = window.__fos__.useCurrentDatasetName();
  const prompt = window.__foo__.usePromptOperatorInput();
  const [reviewer, setReviewer] = useStored("reviewer", "");
  const [selectedRun, setSelectedRun] = useStored("run", "dualmem");
  const [runs, setRuns] = useState<string[] | null>(null);
  const [errorMessage, setErrorMessage] = useState("");
  const findRuns = useCallback(() => {
    callServer<{ runs: string[] }>({ dataset }, "runs").then(
      (response) => setRuns(response.runs),
      (error) => setErrorMessage(getErrorMessage(error)),
    );
  }, [dataset]);
  useEffect(findRuns, [findRuns]);
  const key = runs?.includes(selectedRun) ? selectedRun : runs?.[0];

  const renderBody = () => {
    if (!reviewer) {
      const submit = (event: React.FormEvent<HTMLFormElement>) => {
        event.preventDefault();
        setReviewer(String(new FormData(event.currentTarget).get("name")).trim());
      };
      return (
        <form className="dm-centre" onSubmit={submit}>
          <p>Who is reviewing? Each review decision stores this name, and this browser keeps it.</p>
          <input name="name" placeholder="Your name" required ref={(input) => input?.focus()} />
          <button type="submit">Start</button>
        </form>
      );
    }
    if (!runs) return <p className="dm-centre">{errorMessage || "Loading"}</p>;
    if (!key) {
      return (
        <div className="dm-centre">
          <p>There is nothing to review yet.</p>
          <button type="button" onClick={() => prompt(`${PLUGIN}/discover`, {}, { callback: findRuns })}>
            Discover objects
          </button>
          <button type="button" onClick={findRuns}>
            Look again
          </button>
        </div>
      );
    }
    return (
      <Board key={[dataset, key, reviewer].join("/")} dataset={dataset} run={key} reviewer={reviewer}>
        {runs.length > 1 && (
          <select aria-label="Run" value={key} onChange={(event) => setSelectedRun(event.target.value)}>
            {runs.map((run) => (
              <option key={run}>{run}</option>
            ))}
          </select>
        )}
        <button type="button" title="Change the reviewer" onClick={() => setReviewer("")}>
          {reviewer}
        </button>
      </Board>
    );
  };
  return (
    <div className="dm-review" data-cy="dualmem-review">
      <style>{style}</style>
      {renderBody()}
    </div>
  );
}

window.__fop__.registerComponent({
  name: "dualmem_review",
  label: "Review",
  component: Review,
  type: window.__fop__.PluginComponentType.Panel,
  activator: () => true,
  panelOptions: { surfaces: "grid" },
});
