// The client of Python's ReviewDesk, and its response types.
export const PLUGIN = "@dualmem/dualmem";

export type NormalizedBox = [x: number, y: number, width: number, height: number];
export type Verdict = { verdict: "novel" | "known" | "background" | "bad box"; name: string | null };
export type BoxLocation = { id: string; sample_id: string; bounding_box: NormalizedBox };
export type Tile = BoxLocation & {
  picture: string;
  group: string;
  chance: number | null;
  name: string | null;
  likely: Verdict;
  opposite: Verdict;
  given: Verdict | null;
};
export type Drawn = BoxLocation & Verdict & { replaces?: BoxLocation };
export type Count = { name: string; count: number };
export type Status = {
  purpose: "" | "audit" | "complete" | "bulk" | "check";
  instruction: string;
  queued: number;
  waiting: number;
  classes: Count[];
  others: Count[];
  own_names: string[];
  names: string[];
  images_to_check: string[];
};
export type Overlay = { id: string; kind: string; name: string | null; bounding_box: NormalizedBox };
export type FullImage = { file: string; picture: string; width: number; height: number; boxes: Overlay[] };
export type Connection = { dataset: string; key: string; reviewer: string; browser: string };

/** Python rejected the request. Any other error means that the server or its database did not respond. */
export class ValidationError extends Error {}

type ServerResponse = { result?: { problem?: string }; error?: string; error_message?: string };

export async function callServer<Result>(
  connection: Partial<Connection>,
  call: string,
  args: object = {},
): Promise<Result> {
  const { dataset, ...identity } = connection;
  // A slow call is streamed, so that it has no timeout. Its response is one message, with the reply in `body`.
  const response = (await window.__fou__.getFetchFunction()("POST", "/operators/execute/generator", {
    operator_uri: `${PLUGIN}/review_desk`,
    dataset_name: dataset,
    params: { ...identity, call, arguments: args, stream: true },
  })) as ServerResponse & { body?: ServerResponse };
  const reply = response.body ?? response;
  if (reply.error || !reply.result) throw new Error(reply.error_message || "The server sent no response");
  if (reply.result.problem) throw new ValidationError(reply.result.problem);
  return reply.result as Result;
}

export const getLocation = ({ id, sample_id, bounding_box }: BoxLocation): BoxLocation => ({
  id,
  sample_id,
  bounding_box,
});

/** Returns a random id in the format of a MongoDB ObjectId. */
export function createId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const getErrorMessage = (error: unknown) => (error instanceof Error ? error.message : String(error));
export const formatBoxCount = (count: number) => `${count.toLocaleString()} ${count === 1 ? "box" : "boxes"}`;
