// This labels the sliders, and marks a picture that is out of date.
// Only the browser can tell that it is: a busy or stopped kernel cannot say so.
(() => {
  if (window.lessonsWatched) return;
  window.lessonsWatched = true;
  let stopped = false;

  function stateOf(lesson) {
    if (stopped) return "stopped";
    const stops = [...lesson.querySelectorAll(".widget-readout")].map((readout) => readout.textContent);
    const drawn = JSON.parse(lesson.querySelector("[data-stops]")?.dataset.stops ?? "null");
    return JSON.stringify(stops) === JSON.stringify(drawn) ? "current" : "redrawing";
  }

  // A typed value would be shown but not taken, and a handle would read out its stop's index.
  function describe(slider) {
    const readout = slider.querySelector(".widget-readout");
    const handle = slider.querySelector(".noUi-handle");
    if (!readout || !handle) return;
    readout.contentEditable = false;
    handle.ariaLabel = slider.querySelector(".widget-label").textContent;
    if (handle.ariaValueText !== readout.textContent) handle.ariaValueText = readout.textContent;
  }

  function mark() {
    document.querySelectorAll(".lesson .widget-hslider").forEach(describe);
    for (const lesson of document.querySelectorAll(".lesson")) lesson.dataset.state = stateOf(lesson);
  }

  async function askAfterKernel(address) {
    stopped = await fetch(address, { cache: "no-store" }).then((reply) => !reply.ok, () => true);
    mark();
    setTimeout(askAfterKernel, 2000, address);
  }

  const changes = { childList: true, characterData: true, attributeFilter: ["aria-valuetext"], subtree: true };
  new MutationObserver(mark).observe(document.body, changes);
  mark();
  // Only Voilà names a kernel here. JupyterLab and Colab show a lost one themselves.
  const page = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
  if (page.kernelId) askAfterKernel(`${page.baseUrl}api/kernels/${page.kernelId}`);
})();
