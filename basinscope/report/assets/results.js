// The interactive parts of the result sections: the interpolation sliders, and the list of all commands.
import { downloadFile, getElement } from "#dom";

function initializeSlider(slider) {
  const texts = JSON.parse(slider.dataset.texts);
  const input = slider.querySelector("input");
  input.oninput = () => {
    slider.querySelector(".alpha").textContent = `α = ${(input.value / (texts.length - 1)).toFixed(2)}`;
    slider.querySelector("output").textContent = texts[input.value] || "(empty)";
  };
  input.oninput();
}

function downloadCommands() {
  const commands = [...document.querySelectorAll("pre")].map(({ textContent }) => `${textContent}\n`);
  downloadFile("commands.txt", "text/plain", [...new Set(commands)]);
}

export function initializeResults() {
  document.querySelectorAll(".slider").forEach(initializeSlider);
  getElement("download-commands").onclick = downloadCommands;
}
