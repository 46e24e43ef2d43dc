// What a tab remembers: the token in its storage, and the chosen view in its address.

const TOKEN = "truetally-token";
const PROJECT = "truetally-project";

function store(key, value) {
  if (value) sessionStorage.setItem(key, value);
  else sessionStorage.removeItem(key);
}

export const keptToken = () => sessionStorage.getItem(TOKEN);
export const keepToken = (token) => store(TOKEN, token);

/** The project that was last open, as { id, title }. */
export const lastProject = () => JSON.parse(sessionStorage.getItem(PROJECT));
export const rememberProject = (project) => store(PROJECT, project && JSON.stringify(project));

/** The token without what mail and word processors put around and inside it. Throws if it is damaged. */
export function cleanToken(text) {
  const token = text.replace(/[\s\p{Cf}\p{Quotation_Mark}`<>]/gu, "").replace(/^(Authorization:)?(Bearer)?/i, "");
  const [stray] = /[^\w.=-]/u.exec(token) ?? [];
  if (stray) throw new Error(`The token holds the character “${stray}”, which no token has. It was changed or cut short on its way: copy it again from its source.`);
  return token;
}

/** The part of the address after "#". */
export const readAddress = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function addressOf(fields) {
  return `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value || value === 0))}`;
}

export function writeAddress(fields) {
  const address = addressOf(fields);
  history.replaceState(null, "", address === "#" ? location.pathname : address);
}
