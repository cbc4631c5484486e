// Requests to the server.

/** The server is not there, or is another one than gave this page its cookie. */
export class Unreachable extends Error {}

/** A body makes it a POST. @param {string} path @param {object | Blob} [body] */
export async function request(path, body) {
  const file = body instanceof Blob;
  const headers = { "Content-Type": file ? "application/octet-stream" : "application/json" };
  const options = body && { method: "POST", headers, body: file ? body : JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(() => null);
  if (!response)
    throw new Unreachable(
      `The server does not answer. Start it again with “mcbm workbench RUN --port ${location.port}”.`,
    );
  if (response.status === 403) throw new Unreachable("The server was started again. Open the address that it printed.");
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({}));
  const message = error ?? "The server failed. Its terminal says why.";
  throw response.status < 500 ? new Error(message) : new Unreachable(message);
}

/** @template {Photo} P @param {P} photo @returns {P} */
export function withPictures(photo) {
  const picture = `photos/${photo.id}?v=${photo.digest}`;
  return { ...photo, picture, large: `${picture}&large=true` };
}

/** @type {Source} */
export const source = {
  complete: true,
  async photos(query) {
    const { total, photos } = await request("photos", query);
    return { total, photos: photos.map(withPictures) };
  },
  async photo(id) {
    const photo = await request(`photos/${id}`);
    return photo && withPictures(photo);
  },
  maps: (ids, subject) => request("maps", { ids, ...subject }),
};
