// The JSON API client. The token is read from the URL fragment and kept in session storage.

function readToken() {
  if (!location.hash.startsWith("#token=")) return;
  sessionStorage.setItem("token", location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname); // keep the token out of the address bar
}
readToken();
addEventListener("hashchange", readToken);

export async function fetchJson(path, body) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const postOptions = body && {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, postOptions ?? { headers }).catch(() => {
    throw new Error("the page's server does not answer");
  });
  const reply = await response.json().catch(() => ({ error: response.statusText }));
  if (!response.ok) throw new Error(reply.error);
  return reply;
}
