// What the reader has asked to see. It is kept in the page's address, so that it can be shared.
import { html } from "./dom.js";

export const view = () => Object.fromEntries(new URLSearchParams(location.search));

// An empty value takes its field out of the address.
export const addressOf = (fields) =>
  `./?${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;

export const link = (fields, text) => html("a", { href: addressOf(fields) }, text);

export const resourceKey = ({ container, name, kind }) => [container, name, kind];
export const resourceLink = ({ container, name }) => link({ container, name }, `${container}/${name}`);
