// The microphone, as packets of samples.

// The browser's own cleaning would do the model's work for it.
const UNTOUCHED = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };

const REFUSALS = {
  NotAllowedError:
    "The browser may not use the microphone. Allow it for this site, or open a file.",
  NotFoundError: "There is no microphone. Open a file instead.",
};

/**
 * Gives its `rate`, `listen(onPacket, onLost)` and `close()`. The rate is the device's, since not
 * every browser records at another; the server resamples.
 */
export async function openMicrophone() {
  if (!isSecureContext) {
    throw new Error("Browsers allow the microphone only over HTTPS or on localhost. Open a file.");
  }
  let stream;
  try {
    stream = await navigator.mediaDevices.getUserMedia({ audio: UNTOUCHED });
  } catch (error) {
    throw new Error(REFUSALS[error.name] ?? `The microphone did not start: ${error.message}`);
  }
  const [device] = stream.getAudioTracks();
  const context = new AudioContext();

  function close() {
    device.stop();
    if (context.state !== "closed") context.close();
  }

  try {
    await context.audioWorklet.addModule(new URL("packets.worklet.js", import.meta.url));
  } catch (error) {
    close();
    throw error;
  }
  const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const packets = new AudioWorkletNode(context, "packets", mono);

  function listen(onPacket, onLost) {
    packets.port.onmessage = ({ data }) => device.readyState === "live" && onPacket(data);
    device.onended = onLost;
    context.createMediaStreamSource(stream).connect(packets);
  }

  return { rate: context.sampleRate, listen, close };
}
