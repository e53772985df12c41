(** The headers of a tar archive: ustar, and the GNU and pax ways to give long names and large sizes. *)

let length = 512

type t = { kind : char; name : string; link : string; size : int }

exception Invalid of string

let until_nul text = match String.index_opt text '\000' with Some stop -> String.sub text 0 stop | None -> text
let text block start length = until_nul (String.sub block start length)

let digits ~base text =
  let add sum character =
    let digit = Char.code character - Char.code '0' in
    if digit < 0 || digit >= base || sum > max_int / 32 then raise (Invalid "a number is garbled");
    (sum * base) + digit
  in
  String.fold_left add 0 text

let octal block start length = digits ~base:8 (String.trim (text block start length))

(* From 8 GiB, GNU tar sets the top bit and writes the size in binary. *)
let size block =
  if block.[124] <> '\x80' then octal block 124 12
  else if String.sub block 125 4 = "\000\000\000\000" && block.[129] < '\x10' then
    String.fold_left (fun sum byte -> (sum * 256) + Char.code byte) 0 (String.sub block 129 7)
  else raise (Invalid "a size is garbled")

let has_right_checksum block =
  let sum text = String.fold_left (fun sum byte -> sum + Char.code byte) 0 text in
  let computed = sum block - sum (String.sub block 148 8) + sum "        " in
  try octal block 148 8 = computed with Invalid _ -> false

(** [None] for the zeroes that end an archive. *)
let parse block =
  if String.for_all (( = ) '\000') block then None
  else if not (has_right_checksum block) then raise (Invalid "there is no tar header")
  else
    let prefix = if String.sub block 257 6 = "ustar\000" then text block 345 155 else "" in
    Some { kind = block.[156]; name = prefix ^ "/" ^ text block 0 100; link = text block 157 100; size = size block }

(* A pax header holds records of the form "LENGTH KEY=VALUE\n". *)
let pax_records data =
  let rec from start records =
    if start >= String.length data then List.rev records
    else
      let space = String.index_from data start ' ' in
      let stop = start + digits ~base:10 (String.sub data start (space - start)) in
      let equals = String.index_from data space '=' in
      let key = String.sub data (space + 1) (equals - space - 1) in
      from stop ((key, String.sub data (equals + 1) (stop - equals - 2)) :: records)
  in
  try from 0 [] with Not_found | Invalid_argument _ -> raise (Invalid "a pax header is garbled")

(** Whether the entry's data only amends the next header. *)
let is_extension header = String.contains "LKx" header.kind

(** The changes that such an entry makes, as pax would put them. *)
let amendments header data =
  match header.kind with
  | 'L' -> [ ("path", until_nul data) ]
  | 'K' -> [ ("linkpath", until_nul data) ]
  | _ -> pax_records data

let amend header = function
  | "path", name -> { header with name }
  | "linkpath", link -> { header with link }
  | "size", size -> { header with size = digits ~base:10 size }
  | key, _ when String.starts_with ~prefix:"GNU.sparse." key -> { header with kind = 'S' }
  | _ -> header
