import { useState } from "react";

/** React state that persists in localStorage. */
export function useStored<Value>(name: string, initial: Value): [Value, (value: Value) => void] {
  const key = `dualmem.${name}`;
  const [value, setValue] = useState<Value>(() => JSON.parse(localStorage.getItem(key) ?? "null") ?? initial);
  const store = (changed: Value) => {
    localStorage.setItem(key, JSON.stringify(changed));
    setValue(changed);
  };
  return [value, store];
}
