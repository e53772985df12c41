(** A place in the site. It can't name anything above the root. *)

(** The names from the place up to the root. *)
type t = string list

let root : t = []
let parent : t -> t = function [] -> [] | _ :: above -> above
let step place = function "" | "." -> place | ".." -> parent place | name -> name :: place
let names text = String.split_on_char '/' text
let of_string text = List.fold_left step root (names text)
