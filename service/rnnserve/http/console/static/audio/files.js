// Sound files in, and WAV or CSV files out.

import { el } from "../ui/dom.js";

export const MAX_SECONDS = 600;
const MAX_BYTES = 400e6; // more than MAX_SECONDS of stereo, at 96 kHz and 24 bits

/** Any file that the browser can decode, as one channel at `rate`. */
export async function readSound(file, rate) {
  const tooLong = new Error(
    `${file.name} is too long: the console takes ${MAX_SECONDS / 60} minutes. Use rnnserve run.`,
  );
  if (file.size > MAX_BYTES) throw tooLong;
  let sound;
  try {
    sound = await new OfflineAudioContext(1, 1, rate).decodeAudioData(await file.arrayBuffer());
  } catch {
    throw new Error(`${file.name} holds no sound that this browser can read. Try a WAV file.`);
  }
  if (sound.duration > MAX_SECONDS) throw tooLong;

  const samples = new Float32Array(sound.length);
  for (let channel = 0; channel < sound.numberOfChannels; channel++) {
    const values = sound.getChannelData(channel);
    for (let i = 0; i < samples.length; i++) samples[i] += values[i] / sound.numberOfChannels;
  }
  return samples;
}

/** In float32, so that it holds exactly what the model took or gave. */
export function wavFile({ values, rate }) {
  const words = (...numbers) => Uint32Array.from(numbers);
  const halves = (...numbers) => Uint16Array.from(numbers);
  const IEEE_FLOAT = 3;
  const chunks = new Blob([
    "WAVE",
    // The format, channels, rate, bytes a second, bytes and bits a sample, and no extension.
    ...["fmt ", words(18), halves(IEEE_FLOAT, 1), words(rate, 4 * rate), halves(4, 32, 0)],
    ...["fact", words(4, values.length)],
    ...["data", words(values.byteLength), values],
  ]);
  return new Blob(["RIFF", words(chunks.size), chunks], { type: "audio/wav" });
}

/** A line for each row: the time at which it begins, and its values. */
export function csvFile({ values, rate, width }) {
  const columns = Array.from({ length: width }, (_, index) => `out_${index}`);
  const lines = [`seconds,${columns}\n`];
  for (let row = 0; row * width < values.length; row++) {
    lines.push(`${row / rate},${values.subarray(row * width, (row + 1) * width)}\n`);
  }
  return new Blob(lines, { type: "text/csv" });
}

export function saveFile(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000); // once the download has surely begun
}
