"""The page's only script: it colors the map, and selects nodes by pointer or by legend entry."""

# It is constant, so the content security policy can pin its hash. It reads user text only as data.
SCRIPT = """
const getElement = id => document.getElementById(id);
const map = getElement("map"), menu = getElement("color"), box = getElement("box"), ids = getElement("ids");
const markers = [];
for (const marker of map.querySelectorAll("[data-node]")) markers[marker.dataset.node] = marker;

function selectNodes(isSelected) {
  const selected = markers.filter((marker, index) => marker.classList.toggle("selected", isSelected(index)));
  map.classList.toggle("has-selection", selected.length > 0);
  ids.value = selected.map(marker => marker.textContent).join("\\n");
  getElement("count").textContent = `Selected ids: ${selected.length.toLocaleString("en")}`;
}

menu.onchange = () => {
  const [entries, groups] = JSON.parse(menu.selectedOptions[0].dataset.coloring);
  menu.closest("figure").classList.toggle("colored", entries.length > 0);
  markers.forEach((marker, index) => marker.style.color = entries.length ? entries[groups[index]][0] : "");
  getElement("color-legend").replaceChildren(...entries.map(([color, label], group) => {
    const item = document.createElement("li"), button = item.appendChild(document.createElement("button"));
    button.style.setProperty("--color", color);
    button.textContent = label;
    button.onclick = () => selectNodes(index => groups[index] == group);
    return item;
  }));
};

for (const button of document.querySelectorAll("[data-layer]")) {
  const layer = map.querySelector("." + button.dataset.layer);
  const indices = new Set([...layer.children].map(({dataset}) => Number(dataset.node ?? dataset.around)));
  button.onclick = () => selectNodes(index => indices.has(index));
  button.disabled = false;
}

const toPoint = event =>
  new DOMPoint(event.clientX, event.clientY).matrixTransform(map.getScreenCTM().inverse());
const getCenter = marker => {
  const {x, y, width, height} = marker.getBBox();
  return {x: x + width / 2, y: y + height / 2};
};
let start = null, centers = null;
function drawBox(end) {
  const [x, y] = [Math.min(start.x, end.x), Math.min(start.y, end.y)];
  const bounds = {x, y, width: Math.abs(end.x - start.x), height: Math.abs(end.y - start.y)};
  for (const name in bounds) box.setAttribute(name, bounds[name]);
  return bounds;
}
map.onpointerdown = event => {
  start = toPoint(event);
  map.setPointerCapture(event.pointerId);
};
map.onpointermove = event => start && drawBox(toPoint(event));
map.onpointercancel = () => {
  if (start) drawBox(start);
  start = null;
};
map.onpointerup = event => {
  if (!start) return;
  centers ??= markers.map(getCenter);
  const {x, y, width, height} = drawBox(toPoint(event)), reach = 12 / map.getScreenCTM().a;
  if (2 * Math.max(width, height) > reach) {
    const isInside = point => point.x >= x && point.x <= x + width && point.y >= y && point.y <= y + height;
    selectNodes(index => isInside(centers[index]));
  } else {
    const distances = centers.map(point => Math.hypot(point.x - start.x, point.y - start.y));
    const nearest = Math.min(reach, ...distances);
    selectNodes(index => distances[index] === nearest);
  }
  map.onpointercancel();
};

getElement("clear").onclick = () => selectNodes(() => false);
getElement("copy").onclick = () => {
  ids.select();
  navigator.clipboard?.writeText(ids.value);
};
for (const control of document.querySelectorAll(".needs-script")) control.hidden = false;
"""
