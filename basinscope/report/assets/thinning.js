// Finds the points that share a marker. A large map is thinned, since Plotly redraws every marker on each move of a drag.
import { pointCount } from "#data";

const MAX_UNTHINNED_POINTS = 10_000;
const [UNTHINNED_CELL_PIXELS, CELL_PIXELS, GROUP_CELL_PIXELS] = [1, 3, 24];

// For each point, the number of points in its cell.
export const cellCounts = new Int32Array(pointCount);

// `getCell` returns -1 for a point that is outside the axes' ranges, or has no coordinates.
function createGrid(axes, cellPixels) {
  const [x, y] = axes.map(({ values, range: [min, max], pixels }) => {
    const count = Math.max(1, Math.ceil(pixels / cellPixels));
    return { count, getIndex: (point) => Math.floor(((values[point] - min) / (max - min)) * count) };
  });
  const getCell = (point) => {
    const [column, row] = [x.getIndex(point), y.getIndex(point)];
    return column >= 0 && column < x.count && row >= 0 && row < y.count ? row * x.count + column : -1;
  };
  return { size: x.count * y.count, getCell };
}

// Returns the points to draw, and updates `cellCounts`. `axes` has each axis's `values`, `range` and `pixels`.
// Thinning keeps one point of each cell, and one of each style in each larger cell, so that no group vanishes.
export function thinPoints(points, axes, getStyle = () => null) {
  const isThinned = points.length > MAX_UNTHINNED_POINTS;
  const grid = createGrid(axes, isThinned ? CELL_PIXELS : UNTHINNED_CELL_PIXELS);
  const groupGrid = createGrid(axes, GROUP_CELL_PIXELS);
  const counts = new Int32Array(grid.size);
  const stylesByCell = Array.from({ length: groupGrid.size }, () => new Set());
  const drawnPoints = points.filter((point) => {
    const cell = grid.getCell(point);
    if (cell < 0) return !isThinned;
    const styles = stylesByCell[groupGrid.getCell(point)];
    const isDrawn = ++counts[cell] === 1 || !isThinned || !styles.has(getStyle(point));
    if (isDrawn) styles.add(getStyle(point));
    return isDrawn;
  });
  for (const point of points) cellCounts[point] = counts[grid.getCell(point)] ?? 1;
  return drawnPoints;
}
