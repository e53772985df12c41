(** The files of a tar archive on a block device. Only the index is kept in memory. *)

open Lwt.Syntax

module type S = sig
  type t
  type file

  val find : t -> Path.t -> [ `File of file | `Folder | `Absent ]
  val size : file -> int

  (** Reads as much from [offset] as suits the buffer, and returns that part of it. The buffer holds whole sectors. *)
  val read : t -> file -> offset:int -> Cstruct.t -> Cstruct.t Lwt.t
end

module Make (Block : Nabla.Device.BLOCK) : sig
  include S

  val connect : Block.t -> t Lwt.t
end = struct
  module Index = Map.Make (struct
    type t = Path.t

    let compare = List.compare String.compare
  end)

  type file = { start : int; size : int }
  type entry = File of file | Folder | Symlink of string
  type t = { device : Block.t; index : entry Index.t }

  let longest_extension = 1 lsl 20
  let most_symlinks = 40
  let round_up unit size = (size + unit - 1) / unit * unit

  let sector_size device = (Block.get_info device).sector_size

  let read_into buffer device start length =
    let lead = start mod sector_size device in
    let length = min length (Cstruct.length buffer - lead) in
    let sectors = Cstruct.sub buffer 0 (round_up (sector_size device) (lead + length)) in
    let+ () = Block.read device (start / sector_size device) [ sectors ] in
    Cstruct.sub buffer lead length

  let read_bytes device start length =
    let buffer = Cstruct.create_unsafe (sector_size device + round_up (sector_size device) length) in
    let+ bytes = read_into buffer device start length in
    Cstruct.to_string bytes

  (* An archive needn't list the folders that its files are in. *)
  let rec add path entry index =
    let index = Index.add path entry index and parent = Path.parent path in
    if Index.mem parent index then index else add parent Folder index

  let add_entry (header : Tar_header.t) start index =
    let add entry = add (Path.of_string header.name) entry index in
    match header.kind with
    | '0' | '\000' | '7' -> add (File { start; size = header.size })
    | '1' -> Option.fold (Index.find_opt (Path.of_string header.link) index) ~some:add ~none:index
    | '2' -> add (Symlink header.link)
    | '5' -> add Folder
    | 'S' -> raise (Tar_header.Invalid "a file is stored as sparse")
    | _ -> index

  let connect device =
    let { Block.sector_size; size_sectors } = Block.get_info device in
    let capacity = sector_size * size_sectors in
    let position = ref 0 in
    let rec scan amendments index =
      let* block = if !position < capacity then read_bytes device !position Tar_header.length else Lwt.return "" in
      match Tar_header.parse block with
      | None -> Lwt.return { device; index }
      | Some header ->
          let is_extension = Tar_header.is_extension header in
          let header = if is_extension then header else List.fold_left Tar_header.amend header amendments in
          let start = !position + Tar_header.length in
          if header.size > capacity - start then raise (Tar_header.Invalid "a file is cut short");
          if is_extension && header.size > longest_extension then raise (Tar_header.Invalid "a header is over 1 MiB");
          let* amendments, index =
            if is_extension then
              let+ data = read_bytes device start header.size in
              (Tar_header.amendments header data @ amendments, index)
            else Lwt.return ([], add_entry header start index)
          in
          position := start + round_up Tar_header.length header.size;
          scan amendments index
    in
    Lwt.catch
      (fun () -> scan [] (Index.singleton Path.root Folder))
      (function
        | Tar_header.Invalid cause ->
            Nabla.Device.fail "at byte %d of the disk, %s; make it with: tar -cf site.tar -C FOLDER ." !position cause
        | error -> Lwt.fail error)

  let find archive path =
    let rec walk symlinks place names =
      match (Index.find_opt place archive.index, names) with
      | Some (Symlink target), _ when symlinks < most_symlinks ->
          let from = if String.starts_with ~prefix:"/" target then Path.root else Path.parent place in
          walk (symlinks + 1) from (Path.names target @ names)
      | Some Folder, name :: names -> walk symlinks (Path.step place name) names
      | Some Folder, [] -> `Folder
      | Some (File file), [] -> `File file
      | _ -> `Absent
    in
    walk 0 Path.root (List.rev path)

  let size file = file.size
  let read archive file ~offset buffer = read_into buffer archive.device (file.start + offset) (file.size - offset)
end
