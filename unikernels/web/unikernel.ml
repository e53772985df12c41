(** A web server for a site's files. It knows its devices only by their signatures. *)

open Lwt.Syntax

module Make (Time : Nabla.Device.TIME) (Tcp : Nabla.Device.TCP) (Site : Archive.S) = struct
  module Io = Channel.Make (Time) (Tcp)
  module Http = Cohttp_lwt.Make_server (Io)

  type answer = {
    status : Cohttp.Code.status_code;
    headers : (string * string) list;
    size : int;
    send_body : Io.channel -> unit Lwt.t;
  }

  let notice ?(headers = []) status =
    let text = Cohttp.Code.string_of_status status ^ "\n" in
    let send_body channel = Io.write channel text in
    { status; headers = ("content-type", "text/plain") :: headers; size = String.length text; send_body }

  let content site name file =
    let size = Site.size file in
    let rec send_from offset (channel : Io.channel) =
      if offset = size then Lwt.return_unit
      else
        let* piece = Site.read site file ~offset channel.scratch in
        let* () = Io.send channel piece in
        send_from (offset + Cstruct.length piece) channel
    in
    { status = `OK; headers = [ ("content-type", Magic_mime.lookup name) ]; size; send_body = send_from 0 }

  (* Written anew from the names, so that no request can send the client to another host. *)
  let redirect_to_folder path query =
    let names = List.rev_map (fun name -> Uri.pct_encode ~component:`Generic name ^ "/") path in
    let location = Uri.with_query (Uri.of_string (String.concat "" ("/" :: names))) query in
    notice `Moved_permanently ~headers:[ ("location", Uri.to_string location) ]

  let look_up site target =
    (* Without a host in front, //a/b would read as the host a. *)
    let uri = Uri.of_string (if String.starts_with ~prefix:"/" target then "//site" ^ target else target) in
    let path = Path.of_string (Uri.pct_decode (Uri.path uri)) in
    let wants_index = path = Path.root || String.ends_with ~suffix:"/" (Uri.path uri) in
    let path = if wants_index then Path.step path "index.html" else path in
    match Site.find site path with
    | `File file -> content site (List.hd path) file
    | `Folder when not wants_index -> redirect_to_folder path (Uri.query uri)
    | `Folder | `Absent -> notice `Not_found

  let respond site (request : Cohttp.Request.t) =
    let { status; headers; size; send_body } =
      match request.meth with
      | `GET -> look_up site request.resource
      | `HEAD -> { (look_up site request.resource) with send_body = (fun _ -> Lwt.return_unit) }
      | _ -> notice `Method_not_allowed ~headers:[ ("allow", "GET, HEAD") ]
    in
    let headers = Cohttp.Header.of_list (("content-length", string_of_int size) :: headers) in
    let finish _ (channel : Io.channel) =
      channel.is_done <- not (Cohttp.Request.is_keep_alive request);
      send_body channel
    in
    Lwt.return (Cohttp.Response.make ~status ~headers (), finish)

  let refuse channel status =
    let status = Cohttp.Code.string_of_status status in
    Io.write channel (Printf.sprintf "HTTP/1.1 %s\r\nconnection: close\r\ncontent-length: 0\r\n\r\n" status)

  let serve server channel =
    Lwt.catch
      (fun () ->
        let* () = Http.callback server () channel channel in
        (* cohttp gives no answer to what it can't parse. *)
        if channel.unanswered > 0 then refuse channel `Bad_request else Lwt.return_unit)
      (function Channel.Head_too_long -> refuse channel `Request_header_fields_too_large | error -> Lwt.fail error)

  let start tcp site =
    let server = Http.make_expert ~callback:(fun _ request _ -> respond site request) () in
    Tcp.listen tcp (fun flow -> Io.with_channel flow (serve server))
end
