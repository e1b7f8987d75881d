// The images that wait to go with the next question. They are chosen, pasted or dropped, and are sent as data: URLs.

import { element } from "./markdown.js";

// Every request repeats the conversation's images, so a phone's photos would soon pass the server's limit on a body.
const LARGEST_FILE = 1 << 20;
const LONGEST_SIDE = 2048;

/** @type {(url: string) => HTMLElement} */
export function picture(url) {
  return Object.assign(element("img"), { src: url, alt: "An attached image" });
}

/**
 * A small file that the server can decode goes as it is. Any other that the browser can show becomes a JPEG.
 * @type {(file: File) => Promise<string>}
 */
async function dataUrl(file) {
  const image = await createImageBitmap(file);
  let blob = file;
  if (file.size > LARGEST_FILE || !["image/jpeg", "image/png", "image/webp"].includes(file.type)) {
    const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
    const canvas = new OffscreenCanvas(Math.ceil(image.width * scale), Math.ceil(image.height * scale));
    const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.drawImage(image, 0, 0, canvas.width, canvas.height);
    blob = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
  }
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob);
  });
}

export class Attachments {
  /**
   * @param {Record<string, HTMLElement>} ui
   * @param {(text: string) => void} report
   */
  constructor(ui, report) {
    this.tray = ui.attached;
    this.report = report;
    ui.attach.onclick = () => ui.files.click();
    ui.files.onchange = () => {
      this.read([...ui.files.files]);
      ui.files.value = "";
    };
    // Office programs put a picture of copied text beside the text itself.
    ui.question.onpaste = ({ clipboardData }) => {
      if (!clipboardData.types.includes("text/plain")) this.read([...clipboardData.files]);
    };
    document.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    document.ondrop = (event) => {
      if (event.dataTransfer.files.length === 0) return;
      event.preventDefault();
      this.read([...event.dataTransfer.files]);
    };
  }

  /** @param {File[]} files */
  async read(files) {
    for (const file of files) {
      try {
        this.add(await dataUrl(file));
      } catch {
        this.report(`${file.name} is not an image that this browser can read.`);
      }
    }
  }

  /** @param {string} url */
  add(url) {
    const button = Object.assign(element("button", picture(url)), { title: "Remove", onclick: () => button.remove() });
    this.tray.append(button);
  }

  /** @returns {boolean} */
  isEmpty() {
    return !this.tray.hasChildNodes();
  }

  /** @returns {string[]} */
  take() {
    const urls = [...this.tray.querySelectorAll("img")].map((image) => image.src);
    this.tray.replaceChildren();
    return urls;
  }
}
