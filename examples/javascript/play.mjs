// Reset, step, clone and restore a game on a daemon:  node play.mjs ADDRESS [GAME]

import { createHash } from "node:crypto";
import { Game } from "./envwire.mjs";

const STEPS = 100;
const FRAME_SKIP = 4;

/** Cycle through the actions, and return the frame count, the score and a hash of all pixels. */
async function play(game) {
  const pixels = createHash("sha256");
  let score = 0;
  let row;
  for (let step = 0; step < STEPS && !row?.terminated; step++) {
    row = await game.step(Array(FRAME_SKIP).fill(game.actions[step % game.actions.length]));
    pixels.update(row.obs0);
    score += row.reward;
  }
  return `frame ${row.frame_number}, score ${score}, pixels ${pixels.digest("hex").slice(0, 16)}`;
}

const [address, name = "pong"] = process.argv.slice(2);
let game;
try {
  if (!address) throw new Error("Usage: node play.mjs ADDRESS [GAME]");
  game = await Game.open(address, name);
  await game.reset(0);
  console.log("from the reset:  ", await play(game));
  const state = await game.clone();
  console.log("from the clone:  ", await play(game));
  await game.restore(state);
  console.log("from the restore:", await play(game));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  game?.close();
}
