// Only the browser can tell that a picture is out of date: a busy or stopped kernel cannot say so.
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

  function mark() {
    for (const lesson of document.querySelectorAll(".lesson")) lesson.dataset.state = stateOf(lesson);
  }

  async function askAfterKernel(address) {
    stopped = await fetch(address, { cache: "no-store" }).then((reply) => !reply.ok, () => true);
    mark();
    setTimeout(askAfterKernel, 2000, address);
  }

  new MutationObserver(mark).observe(document.body, { childList: true, characterData: true, subtree: true });
  mark();
  // Only Voilà names a kernel here. JupyterLab and Colab show a lost one themselves.
  const page = JSON.parse(document.getElementById("jupyter-config-data")?.textContent ?? "{}");
  if (page.kernelId) askAfterKernel(`${page.baseUrl}api/kernels/${page.kernelId}`);
})();
