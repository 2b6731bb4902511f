// A turn of the camera moves every point of its picture in a known way, however far away that point is.
//
// A heading is `[yaw, pitch]`, in degrees right and up. A lens is video.start's: `[fx, fy, cx, cy]`, in widths and
// heights of the picture. Points are in the same units, so (1, 1) is the bottom right corner.

const RADIANS = Math.PI / 180;

export const plus = (a, b) => [a[0] + b[0], a[1] + b[1]];
export const minus = (a, b) => [a[0] - b[0], a[1] - b[1]];
export const times = (a, factor) => [a[0] * factor, a[1] * factor];
export const length = (a) => Math.hypot(...a);
export const clamp = (value, limit) => Math.max(-limit, Math.min(limit, value));

/** Of a 4x4 camera-to-world pose. The yaw is the one nearest to `nearYaw`, so that it counts on past a full turn. */
export function headingOf(pose, nearYaw = 0) {
  const yaw = Math.atan2(pose[0][2], pose[2][2]) / RADIANS;
  return [yaw + 360 * Math.round((nearYaw - yaw) / 360), Math.asin(clamp(-pose[1][2], 1)) / RADIANS];
}

/** The turns, across and up, that move half of the picture out of view. */
export const halfField = ([fx, fy]) => [Math.atan(0.5 / fx) / RADIANS, Math.atan(0.5 / fy) / RADIANS];

/** How far down the picture the horizon lies, at this heading. */
export const horizonOf = ([, fy, , cy], [, pitch]) => cy + fy * Math.tan(pitch * RADIANS);

/** Whether a camera at this heading that moves between two positions goes "nowhere", "ahead" (or back) or "aside". */
export function travelOf([yaw], from, to) {
  const [x, y, z] = to.map((value, axis) => value - from[axis]);
  const distance = Math.hypot(x, y, z);
  if (distance < 1e-6) return "nowhere";
  return Math.abs(x * Math.sin(yaw * RADIANS) + z * Math.cos(yaw * RADIANS)) > 0.9 * distance ? "ahead" : "aside";
}

/** Returns a function from a point of the picture at heading `from` to the same point in the picture at `to`. */
export function pointMap([fx, fy, cx, cy], from, to) {
  const sineAndCosine = (degrees) => [Math.sin(degrees * RADIANS), Math.cos(degrees * RADIANS)];
  const [sinFrom, cosFrom] = sineAndCosine(from[1]);
  const [sinTurn, cosTurn] = sineAndCosine(from[0] - to[0]);
  const [sinTo, cosTo] = sineAndCosine(to[1]);
  return (x, y) => {
    // Take the point's ray to a level camera, turn that camera, and tilt it again.
    const [rayX, rayY] = [(x - cx) / fx, (y - cy) / fy];
    const levelY = cosFrom * rayY - sinFrom;
    const levelZ = sinFrom * rayY + cosFrom;
    const turnedX = cosTurn * rayX + sinTurn * levelZ;
    const turnedZ = cosTurn * levelZ - sinTurn * rayX;
    const depth = Math.max(1e-3, cosTo * turnedZ - sinTo * levelY); // what is behind the camera is far outside
    return [cx + (fx * turnedX) / depth, cy + (fy * (cosTo * levelY + sinTo * turnedZ)) / depth];
  };
}
