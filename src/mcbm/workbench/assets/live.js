// The run as the server has it now, for every part of the page.

import { createContext } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { Outbox } from "workbench/outbox.js";
import { request, Unreachable } from "workbench/server.js";

/**
 * @typedef {object} Now
 * @property {Run} run
 * @property {Status} status
 * @property {Outbox} outbox
 * @property {string} offline Why the server cannot be reached, if it cannot.
 * @property {string} refusal Why the last order was not taken, if it was not.
 * @property {() => Promise<void>} poll Asks for the status at once.
 * @property {(order: Order) => Promise<number | null>} submit Comes to the job's id, if the order was taken.
 * @property {(order: Order) => Promise<boolean>} carryOut Like `submit`, but comes to whether the job went well.
 */

export const Live = createContext(/** @type {Now | null} */ (null));
export const useLive = () => /** @type {Now} */ (useContext(Live));

/** The unfinished job that `matches`, if there is one. @param {(order: Required<Order>) => boolean} matches */
export const useWaiting = (matches) => useLive().status.jobs.findLast((job) => !job.result && matches(job.order));

const DOUBLE_CLICK = 200; // milliseconds

/** Drop a double click's second half, since another button may lie there by then. The enlarged view is made for quick answers. */
function dropDoubleClicks() {
  let last = 0;
  /** @param {MouseEvent} event */
  const drop = (event) => {
    const [target, since] = [/** @type {Element} */ (event.target), event.timeStamp - last];
    last = event.timeStamp;
    if (event.detail < 2 || !(target.closest("dialog") ? since < DOUBLE_CLICK : target.closest("button"))) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener("click", drop, true);
}

/**
 * Ask for the status again and again, and for the run whenever it has changed.
 * @param {(run: Run, status: Status) => void} onNews Is called before the page is drawn anew.
 * @returns {Partial<Now>}
 */
export function usePolling(onNews) {
  const [[now, setNow], [refusal, setRefusal]] = [useState({}), useState("")];
  const known = useRef(/** @type {Partial<Now>} */ ({}));
  const turn = useRef(Promise.resolve());

  async function update() {
    let { run, outbox } = known.current;
    try {
      const /** @type {Status} */ status = await request("status");
      if (status.version !== run?.version) run = await request("run");
      outbox ??= new Outbox(status.run);
      if (outbox.waiting.length) outbox.send();
      if (!known.current.offline && JSON.stringify(status) === JSON.stringify(known.current.status)) return;
      if (known.current.offline && run) run = { ...run }; // So all that failed to load is loaded again.
      known.current = { run, status, outbox, offline: "" };
      if (run) onNews(run, status);
    } catch (error) {
      known.current = { ...known.current, offline: /** @type {Error} */ (error).message };
    }
    setNow(known.current);
  }

  function poll() {
    turn.current = turn.current.then(update);
    return turn.current;
  }

  useEffect(() => {
    const busy = () => known.current.status?.jobs.some((job) => !job.result);
    const again = () => poll().then(() => setTimeout(again, busy() ? 300 : 1000));
    again();
    dropDoubleClicks();
  }, []);

  /** @param {Order} order */
  async function submit(order) {
    await known.current.outbox?.send();
    const concepts = known.current.run?.concepts ?? [];
    const ids = (order.names ?? []).flatMap((name) => concepts.find((concept) => concept.name === name)?.id ?? []);
    const job = await request("jobs", { ...order, ids: ids.length === order.names?.length ? ids : [] }).catch((error) =>
      setRefusal(
        error instanceof Unreachable
          ? `“${order.action.replace("_", " ")}” was not done, since the server could not take it. Try it again.`
          : `That was not done. ${error.message}`,
      ),
    );
    if (job) setRefusal("");
    await poll();
    return job?.id ?? null;
  }

  /** @param {Order} order */
  async function carryOut(order) {
    const id = await submit(order);
    const job = () => known.current.status?.jobs.find((other) => other.id === id);
    while (job()?.result === null) await new Promise((resolve) => setTimeout(resolve, 100));
    return id != null && !job()?.result?.error;
  }
  return { ...now, refusal, poll, submit, carryOut };
}
