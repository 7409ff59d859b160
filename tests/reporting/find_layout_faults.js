() => {
  const faults = [];
  const pageWidth = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > pageWidth) faults.push("the page scrolls horizontally");
  if (document.querySelector("h1").getBoundingClientRect().bottom > innerHeight) faults.push("the verdict is off screen");

  // The relative luminance and the contrast ratio of WCAG 2.
  const getLuminance = (color) => {
    const linearise = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
    const [red, green, blue] = color.match(/[\d.]+/g).map(linearise);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const pageLuminance = getLuminance(getComputedStyle(document.body).backgroundColor);
  const getContrast = (color) => {
    const ratio = (getLuminance(color) + 0.05) / (pageLuminance + 0.05);
    return Math.max(ratio, 1 / ratio);
  };

  const boxes = [];
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, element = node.parentElement, text = node.data.trim();
    const isChartText = element instanceof SVGElement;
    if (!text || element.closest("title, noscript") || !element.checkVisibility()) continue;
    if (isChartText && (element.hasAttribute("stroke") || element.getAttribute("opacity") === "0")) continue;  // a halo, or a hidden tick
    if (isChartText && text.endsWith("…") && !element.querySelector("title")) faults.push(`truncated: ${text}`);
    const style = getComputedStyle(element);
    if (!element.closest(".badge") && getContrast(isChartText ? style.fill : style.color) < 4.5) faults.push(`low contrast: ${text}`);
    const range = document.createRange();
    range.selectNode(node);
    const scroller = element.closest(".scroll");
    for (const { left, right, top, bottom } of isChartText ? [element.getBoundingClientRect()] : range.getClientRects()) {
      if (left < -1 || (right > pageWidth + 1 && !scroller)) faults.push(`clipped: ${text}`);
      const inset = (bottom - top) / 4;  // a font's box is taller than its glyphs
      boxes.push({ text, left: left + 1, right: right - 1, top: top + inset, bottom: bottom - inset });
    }
  }
  boxes.sort((first, second) => first.top - second.top);
  boxes.forEach((box, index) => {
    for (let next = index + 1; next < boxes.length && boxes[next].top < box.bottom; next++) {
      const other = boxes[next];
      if (Math.max(box.left, other.left) < Math.min(box.right, other.right)) faults.push(`overlap: ${box.text} / ${other.text}`);
    }
  });

  for (const scroller of document.querySelectorAll(".scroll")) {
    if (scroller.scrollWidth <= scroller.clientWidth + 1) continue;
    if (innerWidth > 1000) faults.push("a table scrolls on a wide screen");
    const firstCell = scroller.querySelector("tbody tr > :first-child:not(:only-child)");
    if (firstCell?.offsetWidth > pageWidth / 2) faults.push(`the sticky column is too wide: ${firstCell.textContent}`);
  }
  if (document.querySelector(".chart .role-mark > :is(path, line):not(:has(title))")) faults.push("a mark has no tooltip");
  return { theme: pageLuminance < 0.5 ? "dark" : "light", width: innerWidth, faults };
}
