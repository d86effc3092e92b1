// Divides numbers into the ranges of a color scale, and formats them with the digits that tell the ranges apart.
const STEP_COUNT = 12;
const [MIN_DIGITS, MAX_DIGITS] = [4, 17];

function countDistinctValues(values) {
  const runs = [];
  for (const value of Float64Array.from(values).sort()) {
    if (value === runs.at(-1)?.value) runs.at(-1).count++;
    else if (!Number.isNaN(value)) runs.push({ value, count: 1 });
  }
  return runs;
}

// The number of points in a step, once each value that is more frequent than that has a step of its own.
function computeStepSize(runs) {
  const counts = Int32Array.from(runs, ({ count }) => count).sort();
  let remainder = counts.reduce((sum, count) => sum + count, 0);
  let stepCount = STEP_COUNT;
  while (stepCount > 1 && counts.at(stepCount - STEP_COUNT - 1) > remainder / stepCount) {
    remainder -= counts.at(stepCount - STEP_COUNT - 1);
    stepCount--;
  }
  return remainder / stepCount;
}

// Returns ascending { min, max } ranges of about equal counts. A frequent value, or an infinity, is a range by itself.
export function findRanges(values) {
  const runs = countDistinctValues(values);
  const stepSize = computeStepSize(runs.filter(({ value }) => Number.isFinite(value)));
  const ranges = [];
  let [position, previousStep] = [0, Number.NaN];
  for (const { value, count } of runs) {
    const isSeparate = count > stepSize || !Number.isFinite(value) || runs.length <= STEP_COUNT;
    const step = isSeparate ? Number.NaN : Math.floor((position + count / 2) / stepSize);
    if (step === previousStep) ranges.at(-1).max = value;
    else ranges.push({ min: value, max: value });
    if (!isSeparate) position += count;
    previousStep = step;
  }
  return ranges;
}

export function formatScalar(value, digits) {
  if (Number.isNaN(value)) return "";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  return String(Math.abs(value) >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

// The fewest significant digits at which the ranges' minima all differ, and no range of several values looks like one.
export function findPrecision(ranges) {
  for (let digits = MIN_DIGITS; digits < MAX_DIGITS; digits++) {
    const isDistinct = (a, b) => a === b || formatScalar(a, digits) !== formatScalar(b, digits);
    if (ranges.every(({ min, max }, index) => isDistinct(min, max) && isDistinct(min, ranges[index + 1]?.min ?? min)))
      return digits;
  }
  return MAX_DIGITS;
}
