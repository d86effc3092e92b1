// Thins a large map to one marker for each cell of a few pixels. Plotly redraws every marker on each move of a drag.
import { pointCount } from "#data";

const CELL_PIXELS = 3;
export const MAX_UNTHINNED_POINTS = 10_000;

// For each point, the point whose marker stands for it, or -1 if it is outside the axes' ranges.
export const representatives = new Int32Array(pointCount);

// Returns the points to draw, and updates `representatives`. `axes` has each axis's `values`, `range` and `pixels`.
export function thinPoints(points, axes) {
  if (points.length <= MAX_UNTHINNED_POINTS) {
    for (const point of points) representatives[point] = point;
    return points;
  }
  const [x, y] = axes.map(({ values, range: [min, max], pixels }) => {
    const count = Math.max(1, Math.ceil(pixels / CELL_PIXELS));
    return { count, getCell: (point) => Math.floor(((values[point] - min) / (max - min)) * count) };
  });
  const cells = new Int32Array(x.count * y.count).fill(-1);
  return points.filter((point) => {
    const column = x.getCell(point);
    const row = y.getCell(point);
    const isVisible = column >= 0 && column < x.count && row >= 0 && row < y.count;
    const cell = row * x.count + column;
    if (isVisible && cells[cell] < 0) cells[cell] = point;
    representatives[point] = isVisible ? cells[cell] : -1;
    return representatives[point] === point;
  });
}
